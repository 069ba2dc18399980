// One sum, planned from what the IR says of its size.
// RUN: mlirfuse-opt %s --fuse-group --fuse-plan=target=sm_90 | FileCheck %s
// RUN: mlirfuse-opt %s --fuse-group --fuse-plan=target=cpu:cores=16 | FileCheck %s

// A plan that is given is kept, by a later fuse-plan too.
// RUN: mlirfuse-opt %s --fuse-group --fuse-plan='target=sm_90 plan="reorder(0) vectorize(swept, 2) bind(lanes=64)"' --fuse-plan | FileCheck %s --check-prefix=PINNED
// PINNED-COUNT-4: vectorize(swept, 2) unroll(1) bind(lanes=64) compute_at(memory)", fuse.reason = "pinned"

// RUN: not mlirfuse-opt %s --fuse-group --fuse-plan='target=sm_90 plan="reorder(0) bind(lanes=128) compute_at(registers)"' 2>&1 | FileCheck %s --check-prefix=ILLEGAL
// ILLEGAL: plan.mlir:{{[0-9]+}}:{{[0-9]+}}: error: the plan '{{.*}}' is illegal: a row is longer than its threads' tiles

#n = affine_map<()[n] -> (n)>

// CHECK-LABEL: func.func @fused_0(
// CHECK-NOT: rfactor(parts
// CHECK: fuse.size_class = "32
func.func @small_hint(%n: index {fuse.symbol = {hint = 100}}, %x: tensor<?xf32> {fuse.shape = #n}) -> tensor<f32> {
  %zero = arith.constant dense<0.0> : tensor<f32>
  %sum = linalg.reduce { arith.addf } ins(%x : tensor<?xf32>) outs(%zero : tensor<f32>) dimensions = [0]
  return %sum : tensor<f32>
}

// CHECK-LABEL: func.func @fused_1(
// CHECK-SAME: rfactor(parts
// CHECK-SAME: fuse.size_class = "32
func.func @large_hint(%n: index {fuse.symbol = {hint = 67108864}}, %x: tensor<?xf32> {fuse.shape = #n}) -> tensor<f32> {
  %zero = arith.constant dense<0.0> : tensor<f32>
  %sum = linalg.reduce { arith.addf } ins(%x : tensor<?xf32>) outs(%zero : tensor<f32>) dimensions = [0]
  return %sum : tensor<f32>
}

// With no hint, the range decides. This one needs 64-bit indices.
// CHECK-LABEL: func.func @fused_2(
// CHECK-SAME: rfactor(parts
// CHECK-SAME: fuse.size_class = "64
func.func @known_to_be_large(%n: index {fuse.symbol = {min = 4294967296}}, %x: tensor<?xf32> {fuse.shape = #n}) -> tensor<f32> {
  %zero = arith.constant dense<0.0> : tensor<f32>
  %sum = linalg.reduce { arith.addf } ins(%x : tensor<?xf32>) outs(%zero : tensor<f32>) dimensions = [0]
  return %sum : tensor<f32>
}

// A range is a fact, and overrules a hint.
// CHECK-LABEL: func.func @fused_3(
// CHECK-NOT: rfactor(parts
// CHECK: fuse.size_class = "32
func.func @impossible_hint(%n: index {fuse.symbol = {hint = 67108864, max = 100}}, %x: tensor<?xf32> {fuse.shape = #n}) -> tensor<f32> {
  %zero = arith.constant dense<0.0> : tensor<f32>
  %sum = linalg.reduce { arith.addf } ins(%x : tensor<?xf32>) outs(%zero : tensor<f32>) dimensions = [0]
  return %sum : tensor<f32>
}
