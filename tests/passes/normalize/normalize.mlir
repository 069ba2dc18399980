// RUN: mlirfuse-opt %s --split-input-file --normalize --mlir-print-local-scope > %t
// RUN: FileCheck %s < %t
// What it gives is left alone, as are kernels and host functions, with or without plans.
// RUN: mlirfuse-opt %t --split-input-file --normalize --mlir-print-local-scope | diff - %t
// RUN: mlirfuse-opt %t --split-input-file --fuse-group --fuse-plan > %t.planned
// RUN: mlirfuse-opt %t.planned --split-input-file --normalize | diff - %t.planned

// Five dynamic dimensions, and two symbols.
// CHECK-LABEL: func.func @symbols(
// CHECK-SAME: %arg0: index {fuse.symbol = {min = 0 : i64}}, %arg1: index {fuse.symbol = {min = 0 : i64}},
// CHECK-SAME: %arg2: tensor<?x?xf32> {fuse.shape = affine_map<()[s0, s1] -> (s0, s1)>}
// CHECK-SAME: %arg3: tensor<?x?xf32> {fuse.shape = affine_map<()[s0, s1] -> (s1, s0)>}
// CHECK-SAME: %arg4: tensor<?xf32> {fuse.shape = affine_map<()[s0, s1] -> (s1)>}
// CHECK: "fuse.view"(%arg3) {{.*}} map = affine_map<(d0, d1) -> (d1, d0)>
// CHECK: "fuse.view"(%arg4) {{.*}} map = affine_map<(d0, d1) -> (d1)>
// CHECK: linalg.generic
// CHECK: arith.addf
func.func @symbols(%x: tensor<?x?xf32>, %y: tensor<?x?xf32>, %z: tensor<?xf32>) -> tensor<?x?xf32> {
  %t = linalg.transpose ins(%y : tensor<?x?xf32>) outs(%x : tensor<?x?xf32>) permutation = [1, 0]
  %b = linalg.broadcast ins(%z : tensor<?xf32>) outs(%x : tensor<?x?xf32>) dimensions = [0]
  %r = linalg.add ins(%t, %b : tensor<?x?xf32>, tensor<?x?xf32>) outs(%x : tensor<?x?xf32>) -> tensor<?x?xf32>
  return %r : tensor<?x?xf32>
}

// -----

// The pointwise work, the combiner from its identity, and the start come apart.
// CHECK-LABEL: func.func @dot(
// CHECK-SAME: %arg0: tensor<8xf32> {{.*}}, %arg1: tensor<8xf32>
// CHECK: %[[PRODUCTS:.*]] = linalg.generic {{.*}} ins(%arg0, %arg1 :
// CHECK: arith.mulf
// CHECK: arith.constant 0.0
// CHECK: %[[SUM:.*]] = linalg.reduce ins(%[[PRODUCTS]] :
// CHECK: linalg.generic {{.*}} ins(%arg2, %[[SUM]] :
// CHECK: arith.addf
func.func @dot(%x: tensor<?xf32>, %y: tensor<8xf32>, %start: tensor<f32>) -> tensor<f32> {
  %r = linalg.dot ins(%x, %y : tensor<?xf32>, tensor<8xf32>) outs(%start : tensor<f32>) -> tensor<f32>
  return %r : tensor<f32>
}

// -----

// CHECK-LABEL: func.func @reshape(
// CHECK-SAME: %arg1: tensor<?xf32> {fuse.shape = affine_map<()[s0] -> (s0 * 4)>}
// CHECK: "fuse.view"(%arg1) {{.*}} map = affine_map<(d0, d1) -> (d0 * 4 + d1)>
func.func @reshape(%x: tensor<?xf32>, %n: index) -> tensor<?x4xf32> {
  %r = tensor.expand_shape %x [[0, 1]] output_shape [%n, 4] : tensor<?xf32> into tensor<?x4xf32>
  return %r : tensor<?x4xf32>
}
