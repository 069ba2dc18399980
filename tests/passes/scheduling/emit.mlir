// The plans are pinned, so that these check the mechanism and not the heuristics.
// RUN: mlirfuse-opt %s --fuse-group --fuse-plan='target=cpu:isa=avx2 plan="reorder(0, 1) merge(rows=1) vectorize(swept, 8) unroll(2)"' --fuse-emit | FileCheck %s --check-prefix=CPU
// RUN: mlirfuse-opt %s --fuse-group --fuse-plan='target=sm_90 plan="reorder(0, 1) merge(rows=1) vectorize(swept, 4) unroll(2) bind(lanes=128) compute_at(registers)"' --fuse-emit | FileCheck %s --check-prefix=GPU

// The whole way, from plain linalg to assembly.
// RUN: mlirfuse-opt %s --cpu=target=cpu:isa=portable --emit=llvm | FileCheck %s --check-prefix=LLVM
// RUN: mlirfuse-opt %s --gpu=target=sm_90 --emit=ptx | FileCheck %s --check-prefix=PTX

// RUN: not mlirfuse-opt %s --fuse-group --fuse-emit 2>&1 | FileCheck %s --check-prefix=UNPLANNED
// UNPLANNED: error: the kernel has no plan; run fuse-plan first

// CPU: fuse.launches = {fused_0 =
// CPU-NOT: linalg.
// CPU: scf.for
// CPU-COUNT-2: llvm.load {{.*}} -> vector<8xf32>
// CPU: llvm.store {{.*}} : vector<8xf32>
// CPU-NOT: linalg.
// CPU-NOT: @softmax

// The row is loaded once, in two vectors a thread. Each reduction goes across the warp by
// shuffles, and across the block through shared memory.
// GPU: gpu.func @fused_0(
// GPU-COUNT-2: llvm.load {{.*}} {alignment = 16 : i64} : !llvm.ptr -> vector<4xf32>
// GPU-NOT: llvm.load {{.*}} : !llvm.ptr ->
// GPU: {{nvvm.shfl|gpu.shuffle}}
// GPU: gpu.barrier
// GPU-NOT: llvm.load {{.*}} : !llvm.ptr ->
// GPU: gpu.return

// LLVM: define {{.*}} @fused_0(

// PTX: .entry fused_0(
// PTX: ld.global{{.*}}.v4.
// PTX: shfl.sync
// PTX: st.global{{.*}}.v4.
func.func @softmax(%x: tensor<4096x1024xf32>) -> tensor<4096x1024xf32> {
  %y = linalg.softmax dimension(1) ins(%x : tensor<4096x1024xf32>) outs(%x : tensor<4096x1024xf32>) -> tensor<4096x1024xf32>
  return %y : tensor<4096x1024xf32>
}
