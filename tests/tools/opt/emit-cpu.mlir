// RUN: mlirfuse-opt %s --lower-cpu --emit=llvm | FileCheck %s --check-prefix=LLVM
// RUN: mlirfuse-opt %s --lower-cpu --emit=asm | FileCheck %s --check-prefix=ASM
// RUN: not mlirfuse-opt %s --lower-cpu --emit=ptx 2>&1 | FileCheck %s --check-prefix=PTX
// RUN: not mlirfuse-opt %s --emit=llvm 2>&1 | FileCheck %s --check-prefix=EARLY

// LLVM: define float @square(float
// LLVM: fmul float
// ASM: square:
// ASM: mul
// PTX: error: the target is 'cpu:{{.*}}', and PTX needs a GPU
// EARLY: emit-cpu.mlir: error: LLVM cannot compile for 'cpu:{{.*}}': the module is not fully lowered
func.func @square(%x: f32) -> f32 {
  %0 = arith.mulf %x, %x : f32
  return %0 : f32
}
