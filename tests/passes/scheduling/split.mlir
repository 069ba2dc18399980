// RUN: mlirfuse-opt %s --fuse-split=parts=8 --mlir-print-local-scope | FileCheck %s --check-prefix=EIGHT
// RUN: mlirfuse-opt %s --fuse-split=parts=8 --fuse-split=parts=8 --mlir-print-local-scope | FileCheck %s --check-prefix=EIGHT
// RUN: mlirfuse-opt %s --fuse-split='parts=64 fan-in=8' | FileCheck %s --check-prefix=LEVELS
// RUN: mlirfuse-opt %s --fuse-split=target=sm_90 | FileCheck %s --check-prefix=CHOSEN
// RUN: mlirfuse-opt %s -p 'fusion, fuse-plan{target=sm_90}, fuse-split' | FileCheck %s --check-prefix=KERNEL
// RUN: not mlirfuse-opt %s --fuse-split=fan-in=1 2>&1 | FileCheck %s --check-prefix=BAD
// BAD: error: fuse-split needs parts of at least 0 and a fan-in of at least 2

// The extent need not divide: the last chunk is filled up with the identity.
// EIGHT-LABEL: func.func @norm(
// EIGHT: "fuse.chunks"{{.*}}identity = 0.000000e+00 : f32{{.*}} -> tensor<8x8388609xf32>
// EIGHT-NOT: fuse.chunks
// EIGHT: linalg.reduce {{.*}} outs({{.*}} : tensor<8xf32>) dimensions = [1]
// EIGHT-NOT: fuse.chunks
// EIGHT: linalg.reduce {{.*}} outs({{.*}} : tensor<f32>) dimensions = [0]

// LEVELS-LABEL: func.func @norm(
// LEVELS: linalg.reduce {{.*}} outs({{.*}} : tensor<64xf32>)
// LEVELS: linalg.reduce {{.*}} outs({{.*}} : tensor<8xf32>)
// LEVELS: linalg.reduce {{.*}} outs({{.*}} : tensor<f32>)

// CHOSEN-LABEL: func.func @norm(
// CHOSEN: fuse.chunks

// A pointwise producer has no rows to lend, so the reduction takes its own split. The producer is
// in the first level and the square root in the last, all in one kernel.
// KERNEL: func.func @fused_0(
// KERNEL-SAME: rfactor(parts
// KERNEL: arith.mulf
// KERNEL-NOT: "fuse.store"
// KERNEL: "fuse.chunks"
// KERNEL-COUNT-2: linalg.reduce
// KERNEL-NOT: "fuse.store"
// KERNEL: math.sqrt
// KERNEL: func.func @norm(
// KERNEL-NEXT: memref.alloc
// KERNEL-NEXT: call @fused_0
// KERNEL-NEXT: return
func.func @norm(%x: tensor<67108865xf32>) -> tensor<f32> {
  %zero = arith.constant dense<0.0> : tensor<f32>
  %squares = arith.mulf %x, %x : tensor<67108865xf32>
  %sum = linalg.reduce { arith.addf } ins(%squares : tensor<67108865xf32>) outs(%zero : tensor<f32>) dimensions = [0]
  %root = math.sqrt %sum : tensor<f32>
  return %root : tensor<f32>
}

// Dynamic, and over axes on both sides of the parallel one.
// EIGHT-LABEL: func.func @channel_max(
// EIGHT: "fuse.chunks"{{.*}}dimensions = array<i64: 0, 2>, identity = 0xFF800000 : f32{{.*}} -> tensor<3x8x?xf32>
// EIGHT: linalg.reduce {{.*}} outs({{.*}} : tensor<3x8xf32>) dimensions = [2]
// EIGHT: linalg.reduce {{.*}} outs({{.*}} : tensor<3xf32>) dimensions = [1]
func.func @channel_max(%x: tensor<?x3x?xf32>) -> tensor<3xf32> {
  %lowest = arith.constant dense<0xFF800000> : tensor<3xf32>
  %max = linalg.reduce { arith.maximumf } ins(%x : tensor<?x3x?xf32>) outs(%lowest : tensor<3xf32>) dimensions = [0, 2]
  return %max : tensor<3xf32>
}

// There are enough rows to fill the machine.
// CHOSEN-LABEL: func.func @many_rows(
// CHOSEN-NOT: fuse.chunks
func.func @many_rows(%x: tensor<65536x256xf32>) -> tensor<65536xf32> {
  %zero = arith.constant dense<0.0> : tensor<65536xf32>
  %sum = linalg.reduce { arith.addf } ins(%x : tensor<65536x256xf32>) outs(%zero : tensor<65536xf32>) dimensions = [1]
  return %sum : tensor<65536xf32>
}
