// RUN: mlirfuse-opt %s --split-input-file --fuse-group --mlir-print-local-scope | FileCheck %s

// A permute before a reduction is only an address: one kernel, and no buffer but the result.
// CHECK: func.func @fused_0(
// CHECK-SAME: fuse.axes = affine_map<() -> (512, 64)>, fuse.kept = 1
// CHECK-NEXT: "fuse.load"(%arg0) {{.*}} map = affine_map<(d0, d1) -> (d0 + d1 * 512)>
// CHECK-NOT: "fuse.store"
// CHECK: linalg.reduce
// CHECK-LABEL: func.func @permute_then_sum(
// CHECK-NEXT: memref.alloc() {{.*}} : memref<512xf32>
// CHECK-NEXT: call @fused_0
// CHECK-NEXT: return
func.func @permute_then_sum(%x: tensor<64x512xf32>) -> tensor<512xf32> {
  %empty = tensor.empty() : tensor<512x64xf32>
  %zero = arith.constant dense<0.0> : tensor<512xf32>
  %t = linalg.transpose ins(%x : tensor<64x512xf32>) outs(%empty : tensor<512x64xf32>) permutation = [1, 0]
  %sum = linalg.reduce { arith.addf } ins(%t : tensor<512x64xf32>) outs(%zero : tensor<512xf32>) dimensions = [1]
  return %sum : tensor<512xf32>
}

// -----

// Reduction, pointwise, full reduction: the maximum's first level takes the rows of the first
// kernel as its split, so the data is read once. The square root joins the last level.
// CHECK: func.func @fused_0(
// CHECK-SAME: fuse.axes = affine_map<() -> (4096, 1024)>, fuse.kept = 1
// CHECK: "fuse.load"
// CHECK-NOT: "fuse.load"
// CHECK: math.exp
// CHECK-NOT: "fuse.load"
// CHECK: "fuse.partial"
// CHECK: arith.maximumf
// CHECK: func.func @fused_1(
// CHECK-SAME: fuse.axes = affine_map<()[s0] -> (s0)>, fuse.kept = 0
// CHECK: linalg.reduce
// CHECK: math.sqrt
// CHECK-LABEL: func.func @softmax_then_max(
// CHECK-COUNT-2: call @
// CHECK-NOT: call @
func.func @softmax_then_max(%x: tensor<4096x1024xf32>) -> (tensor<4096x1024xf32>, tensor<f32>) {
  %lowest = arith.constant dense<0xFF800000> : tensor<f32>
  %y = linalg.softmax dimension(1) ins(%x : tensor<4096x1024xf32>) outs(%x : tensor<4096x1024xf32>) -> tensor<4096x1024xf32>
  %max = linalg.reduce { arith.maximumf } ins(%y : tensor<4096x1024xf32>) outs(%lowest : tensor<f32>) dimensions = [0, 1]
  %root = math.sqrt %max : tensor<f32>
  return %y, %root : tensor<4096x1024xf32>, tensor<f32>
}

// -----

// Siblings share their load.
// CHECK: func.func @fused_0(
// CHECK: %[[X:.*]] = "fuse.load"
// CHECK-COUNT-2: linalg.reduce ins(%[[X]] :
// CHECK-LABEL: func.func @sum_and_product(
// CHECK: call @
// CHECK-NEXT: return
func.func @sum_and_product(%x: tensor<64x512xf32>) -> (tensor<64xf32>, tensor<64xf32>) {
  %zero = arith.constant dense<0.0> : tensor<64xf32>
  %one = arith.constant dense<1.0> : tensor<64xf32>
  %sum = linalg.reduce { arith.addf } ins(%x : tensor<64x512xf32>) outs(%zero : tensor<64xf32>) dimensions = [1]
  %product = linalg.reduce { arith.mulf } ins(%x : tensor<64x512xf32>) outs(%one : tensor<64xf32>) dimensions = [1]
  return %sum, %product : tensor<64xf32>, tensor<64xf32>
}

// -----

// A refused fusion says why.
// CHECK-LABEL: func.func @two_directions(
// CHECK-SAME: fuse.refusals = ["fused_0 and fused_1: they reduce along different axes"]
func.func @two_directions(%x: tensor<8x16x32xf32>) -> (tensor<16x32xf32>, tensor<8x32xf32>) {
  %a = arith.constant dense<0.0> : tensor<16x32xf32>
  %b = arith.constant dense<0.0> : tensor<8x32xf32>
  %outer = linalg.reduce { arith.addf } ins(%x : tensor<8x16x32xf32>) outs(%a : tensor<16x32xf32>) dimensions = [0]
  %middle = linalg.reduce { arith.addf } ins(%x : tensor<8x16x32xf32>) outs(%b : tensor<8x32xf32>) dimensions = [1]
  return %outer, %middle : tensor<16x32xf32>, tensor<8x32xf32>
}
