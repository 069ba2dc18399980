// The left operand has size (3072, 196) and stride (1, 3072). Each run after the first changes the
// plan or a map, so that the template would misread an operand.

// RUN: mlirfuse-opt %s --pass-pipeline='gemm{target=cpu:isa=avx512}' | FileCheck %s
// RUN: sed '/^ /s/left=along-width/left=in-place/' %s | not mlirfuse-opt --pass-pipeline=fuse-verify-gemm 2>&1 | FileCheck %s --check-prefix=DEPTH
// RUN: sed '/^ /s/right=along-depth/right=along-width/' %s | not mlirfuse-opt --pass-pipeline=fuse-verify-gemm 2>&1 | FileCheck %s --check-prefix=WIDTH
// RUN: sed '/^ /s/(m + k/(m * s0 + k/' %s | not mlirfuse-opt --pass-pipeline=fuse-verify-gemm 2>&1 | FileCheck %s --check-prefix=SYMBOL
// RUN: sed '/^ /s/(m + k/(m floordiv 5 + n + k/' %s | not mlirfuse-opt --pass-pipeline=fuse-verify-gemm 2>&1 | FileCheck %s --check-prefix=AXES
// RUN: sed '/^ /s/arith.addf/arith.maximumf/' %s | not mlirfuse-opt --pass-pipeline=fuse-verify-gemm 2>&1 | FileCheck %s --check-prefix=SUM

// DEPTH: error: {{.*}} left=in-place needs a stride of 1 along the depth, not 3072
// WIDTH: error: {{.*}} right=along-width needs a stride of 1 along the columns, not 196
// SYMBOL: error: {{.*}} left=along-width needs a stride of 1 along the rows, not s0
// AXES: error: {{.*}} each operand must have an axis of its own
// SUM: error: {{.*}} its only reduction must be an f32 sum of products

// Both operands are transposed in registers, and the widest tile has 8 by 3 accumulators.
// CHECK: llvm.func @mix_worker
// CHECK: vector.shuffle
// CHECK: %{{.*}}:24 = scf.for
// CHECK-COUNT-24: math.fma {{.*}} : vector<16xf32>
// CHECK-NEXT: scf.yield
// CHECK: llvm.intr.masked.store
// CHECK: llvm.func @mix(

#all = affine_map<(b, m, n, k) -> (b, m, n, k)>
#none = affine_map<(b, m, n, k) -> ()>
!terms = tensor<1x3072x196x196xf32>
!product = tensor<1x3072x196xf32>

func.func @mix(%stride: index {fuse.symbol = {hint = 1 : i64}},
    %a: memref<602112xf32> {fuse.size = affine_map<() -> (602112)>},
    %b: memref<38416xf32> {fuse.size = affine_map<() -> (38416)>},
    %out: memref<602112xf32> {fuse.size = affine_map<() -> (602112)>})
    attributes {fuse.axes = affine_map<() -> (1, 3072, 196, 196)>, fuse.kept = 3 : i64,
                fuse.gemm = "gemm(tile=8x3x16, left=along-width, right=along-depth)"} {
  %left = "fuse.load"(%a) {guards = #none, map = affine_map<(b, m, n, k)[s0] -> (m + k * 3072)>} : (memref<602112xf32>) -> !terms
  %right = "fuse.load"(%b) {guards = #none, map = affine_map<(b, m, n, k) -> (n * 196 + k)>} : (memref<38416xf32>) -> !terms
  %empty = tensor.empty() : !terms
  %terms = linalg.generic {indexing_maps = [#all, #all, #all], iterator_types = ["parallel", "parallel", "parallel", "parallel"]}
      ins(%left, %right : !terms, !terms) outs(%empty : !terms) {
  ^bb0(%x: f32, %y: f32, %unused: f32):
    %term = arith.mulf %x, %y : f32
    linalg.yield %term : f32
  } -> !terms
  %zero = arith.constant 0.0 : f32
  %room = tensor.empty() : !product
  %zeros = linalg.fill ins(%zero : f32) outs(%room : !product) -> !product
  %product = linalg.reduce { arith.addf } ins(%terms : !terms) outs(%zeros : !product) dimensions = [3]
  "fuse.store"(%product, %out) {guards = affine_map<(b, m, n) -> ()>, map = affine_map<(b, m, n) -> (m * 196 + n)>} : (!product, memref<602112xf32>) -> ()
  return
}
