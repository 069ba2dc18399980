// RUN: mlirfuse-opt %s --convert-torch-to-linalg | FileCheck %s

// The torch dialects parse, and a pass given as a flag is nested where it has to be.
// CHECK: linalg.generic
// CHECK: math.exp
func.func @exp(%x: tensor<8xf32>) -> !torch.vtensor<[8],f32> {
  %0 = torch_c.from_builtin_tensor %x : tensor<8xf32> -> !torch.vtensor<[8],f32>
  %1 = torch.aten.exp %0 : !torch.vtensor<[8],f32> -> !torch.vtensor<[8],f32>
  return %1 : !torch.vtensor<[8],f32>
}
