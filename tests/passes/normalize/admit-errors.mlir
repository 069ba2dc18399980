// RUN: mlirfuse-opt %s --import --cpu --split-input-file --verify-diagnostics

!t = !torch.vtensor<[8],f32>
func.func @unknown(%x: !t) -> !t {
  // expected-error @below {{'torch.aten.erfinv' is not supported}}
  %0 = torch.aten.erfinv %x : !t -> !t
  return %0 : !t
}

// -----

!t = !torch.vtensor<[8],ui8>
func.func @unsigned(%x: !t, %y: !t) -> !t {
  // expected-error @below {{'torch.aten.maximum' may take uint8 for signed}}
  %0 = torch.aten.maximum %x, %y : !t, !t -> !t
  return %0 : !t
}

// -----

!t = !torch.vtensor<[0,4],f32>
func.func @empty(%x: !t) -> !t {
  // expected-error @below {{'torch.aten.exp' has the type !torch.vtensor<[0,4],f32>}}
  %0 = torch.aten.exp %x : !t -> !t
  return %0 : !t
}

// -----

func.func @mixed(%x: !torch.vtensor<[8],si64>) -> !torch.vtensor<[8],i1> {
  %half = torch.constant.float 0.5
  // expected-error @below {{'torch.aten.gt.Scalar' compares different types}}
  %0 = torch.aten.gt.Scalar %x, %half : !torch.vtensor<[8],si64>, !torch.float -> !torch.vtensor<[8],i1>
  return %0 : !torch.vtensor<[8],i1>
}

// -----

!t = !torch.vtensor<[?],f32>
func.func @cannot_fuse(%x: !t) -> !t {
  %0 = torch.constant.int 0
  %1 = torch.constant.int 1
  %3 = torch.constant.int 3
  // expected-error @below {{needs sizes and indices that are sums, products and quotients of sizes}}
  %r = torch.aten.slice.Tensor %x, %0, %1, %3, %1 : !t, !torch.int, !torch.int, !torch.int, !torch.int -> !t
  return %r : !t
}
