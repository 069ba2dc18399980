// RUN: mlirfuse-opt %s --fuse-admit | FileCheck %s
// RUN: mlirfuse-opt %s --import --gpu=target=sm_90 --emit=ptx | FileCheck %s --check-prefix=PTX

// A half type computes in float32, so the number is not rounded first.
// CHECK-LABEL: func.func @scaled(
// CHECK-SAME: %arg1: !torch.vtensor<[4],f16> {fuse.literal = dense<[1.000000e+00, 2.000000e+00
// CHECK: %[[WIDE:.*]] = torch.aten.to.dtype %arg0, {{.*}} -> !torch.vtensor<[?,4],f32>
// CHECK: %[[PRODUCT:.*]] = torch.aten.mul.Scalar %[[WIDE]], {{.*}} -> !torch.vtensor<[?,4],f32>
// CHECK: torch.aten.to.dtype %[[PRODUCT]], {{.*}} -> !torch.vtensor<[?,4],f16>

// A maximum takes the NaN of each operand.
// CHECK: torch.aten.maximum %[[A:.*]], %[[B:.*]] :
// CHECK: torch.aten.ne.Tensor %[[A]], %[[A]]
// CHECK: torch.aten.where.self
// CHECK: torch.aten.ne.Tensor %[[B]], %[[B]]
// CHECK: torch.aten.where.self

// PTX: .target sm_90
// PTX: .visible .entry
// PTX: mul.rn.f32
// PTX-NOT: .entry
func.func @scaled(%x: !torch.vtensor<[?,4],f16>) -> !torch.vtensor<[?,4],f16> {
  %s = torch.constant.float 1.0e5
  %w = torch.vtensor.literal(dense<[1.0, 2.0, 3.0, 4.0]> : tensor<4xf16>) : !torch.vtensor<[4],f16>
  %0 = torch.aten.mul.Scalar %x, %s : !torch.vtensor<[?,4],f16>, !torch.float -> !torch.vtensor<[?,4],f16>
  %1 = torch.aten.maximum %0, %w : !torch.vtensor<[?,4],f16>, !torch.vtensor<[4],f16> -> !torch.vtensor<[?,4],f16>
  return %1 : !torch.vtensor<[?,4],f16>
}
