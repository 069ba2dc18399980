// RUN: mlirfuse-opt %s --fuse-group --fuse-online | FileCheck %s

// In a planned kernel, the plan decides.
// RUN: mlirfuse-opt %s --fuse-group --fuse-plan='target=cpu plan="reorder(0)"' --fuse-online | FileCheck %s --check-prefix=OFF
// OFF-NOT: fuse.merge
// OFF: func.func @scaled_squares(

!row = tensor<4096xf32>
!one = tensor<f32>

// The state is a maximum and a sum, which the combiner rescales.
// CHECK-LABEL: func.func @fused_0(
// CHECK: :2 = "fuse.merge"
// CHECK: arith.maximumf
// CHECK: math.exp
// CHECK: "fuse.yield"
// CHECK: math.log
func.func @log_sum_exp(%x: !row) -> !one {
  %zero = arith.constant dense<0.0> : !one
  %lowest = arith.constant dense<0xFF800000> : !one
  %max = linalg.reduce { arith.maximumf } ins(%x : !row) outs(%lowest : !one) dimensions = [0]
  %maxes = linalg.broadcast ins(%max : !one) outs(%x : !row) dimensions = [0]
  %shifted = arith.subf %x, %maxes : !row
  %weights = math.exp %shifted : !row
  %sum = linalg.reduce { arith.addf } ins(%weights : !row) outs(%zero : !one) dimensions = [0]
  %log = math.log %sum : !one
  %r = arith.addf %log, %max : !one
  return %r : !one
}

// CHECK-LABEL: func.func @fused_1(
// CHECK: "fuse.merge"
// CHECK-NOT: math.exp
// CHECK: "fuse.yield"
func.func @variance(%x: !row) -> !one {
  %zero = arith.constant dense<0.0> : !one
  %count = arith.constant dense<4096.0> : !one
  %sum = linalg.reduce { arith.addf } ins(%x : !row) outs(%zero : !one) dimensions = [0]
  %mean = arith.divf %sum, %count : !one
  %means = linalg.broadcast ins(%mean : !one) outs(%x : !row) dimensions = [0]
  %gaps = arith.subf %x, %means : !row
  %squares = linalg.dot ins(%gaps, %gaps : !row, !row) outs(%zero : !one) -> !one
  %r = arith.divf %squares, %count : !one
  return %r : !one
}

// Three sweeps become one. The state gains the sum of x * exp(x).
// CHECK-LABEL: func.func @fused_2(
// CHECK: :3 = "fuse.merge"
// CHECK-NOT: linalg.reduce
// CHECK: func.func @entropy(
func.func @entropy(%x: !row) -> !one {
  %zero = arith.constant dense<0.0> : !one
  %lowest = arith.constant dense<0xFF800000> : !one
  %max = linalg.reduce { arith.maximumf } ins(%x : !row) outs(%lowest : !one) dimensions = [0]
  %maxes = linalg.broadcast ins(%max : !one) outs(%x : !row) dimensions = [0]
  %shifted = arith.subf %x, %maxes : !row
  %weights = math.exp %shifted : !row
  %sum = linalg.reduce { arith.addf } ins(%weights : !row) outs(%zero : !one) dimensions = [0]
  %log = math.log %sum : !one
  %logs = linalg.broadcast ins(%log : !one) outs(%x : !row) dimensions = [0]
  %surprise = arith.subf %logs, %shifted : !row
  %p = linalg.softmax dimension(0) ins(%x : !row) outs(%x : !row) -> !row
  %r = linalg.dot ins(%p, %surprise : !row, !row) outs(%zero : !one) -> !one
  return %r : !one
}

// Of softmax(x) from the distribution whose logarithms are %log_q.
// CHECK-LABEL: func.func @fused_3(
// CHECK: "fuse.merge"
// CHECK-NOT: linalg.reduce
// CHECK: func.func @kl_divergence(
func.func @kl_divergence(%x: !row, %log_q: !row) -> !one {
  %zero = arith.constant dense<0.0> : !one
  %lowest = arith.constant dense<0xFF800000> : !one
  %max = linalg.reduce { arith.maximumf } ins(%x : !row) outs(%lowest : !one) dimensions = [0]
  %maxes = linalg.broadcast ins(%max : !one) outs(%x : !row) dimensions = [0]
  %shifted = arith.subf %x, %maxes : !row
  %weights = math.exp %shifted : !row
  %sum = linalg.reduce { arith.addf } ins(%weights : !row) outs(%zero : !one) dimensions = [0]
  %log = math.log %sum : !one
  %logs = linalg.broadcast ins(%log : !one) outs(%x : !row) dimensions = [0]
  %log_p = arith.subf %shifted, %logs : !row
  %p = math.exp %log_p : !row
  %log_ratio = arith.subf %log_p, %log_q : !row
  %r = linalg.dot ins(%p, %log_ratio : !row, !row) outs(%zero : !one) -> !one
  return %r : !one
}

// No correction of a sum of absolute values makes up for a shift that has moved.
// CHECK-LABEL: func.func @fused_4(
// CHECK-NOT: fuse.merge
// CHECK: func.func @absolute_gaps(
func.func @absolute_gaps(%x: !row) -> !one {
  %zero = arith.constant dense<0.0> : !one
  %sum = linalg.reduce { arith.addf } ins(%x : !row) outs(%zero : !one) dimensions = [0]
  %sums = linalg.broadcast ins(%sum : !one) outs(%x : !row) dimensions = [0]
  %gaps = arith.subf %x, %sums : !row
  %sizes = math.absf %gaps : !row
  %r = linalg.reduce { arith.addf } ins(%sizes : !row) outs(%zero : !one) dimensions = [0]
  return %r : !one
}

// The division keeps the sum in range, so it must not move out of it.
// CHECK-LABEL: func.func @fused_5(
// CHECK-NOT: fuse.merge
// CHECK: func.func @scaled_squares(
func.func @scaled_squares(%x: !row) -> !one {
  %zero = arith.constant dense<0.0> : !one
  %lowest = arith.constant dense<0xFF800000> : !one
  %max = linalg.reduce { arith.maximumf } ins(%x : !row) outs(%lowest : !one) dimensions = [0]
  %maxes = linalg.broadcast ins(%max : !one) outs(%x : !row) dimensions = [0]
  %scaled = arith.divf %x, %maxes : !row
  %r = linalg.dot ins(%scaled, %scaled : !row, !row) outs(%zero : !one) -> !one
  return %r : !one
}
