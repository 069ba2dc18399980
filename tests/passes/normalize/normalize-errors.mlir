// What fuse-normalize cannot take gets one message, at its line.
// RUN: mlirfuse-opt %s --split-input-file --verify-diagnostics --fuse-normalize

func.func @contradiction(%x: tensor<?xf32>) -> (tensor<3xf32>, tensor<4xf32>) {
  %a = tensor.cast %x : tensor<?xf32> to tensor<3xf32>
  // expected-error @below {{a size would have to be both 3 and 4}}
  %b = tensor.cast %x : tensor<?xf32> to tensor<4xf32>
  return %a, %b : tensor<3xf32>, tensor<4xf32>
}

// -----

func.func @ordered(%x: tensor<8xf32>, %start: tensor<f32>) -> tensor<f32> {
  // expected-error @below {{the reduction cannot be reordered}}
  %r = linalg.reduce { arith.divf } ins(%x : tensor<8xf32>) outs(%start : tensor<f32>) dimensions = [0]
  return %r : tensor<f32>
}

// -----

func.func @size_from_data(%sizes: tensor<i64>) -> tensor<?xf32> {
  %size = tensor.extract %sizes[] : tensor<i64>
  %n = arith.index_cast %size : i64 to index
  // expected-error @below {{'tensor.empty' needs sizes and indices that are sums, products and quotients of sizes}}
  %r = tensor.empty(%n) : tensor<?xf32>
  return %r : tensor<?xf32>
}

// -----

func.func @control_flow(%c: i1, %x: tensor<8xf32>, %y: tensor<8xf32>) -> tensor<8xf32> {
  // expected-error @below {{'scf.if' is not supported}}
  %r = scf.if %c -> tensor<8xf32> { scf.yield %x : tensor<8xf32> } else { scf.yield %y : tensor<8xf32> }
  return %r : tensor<8xf32>
}

// -----

func.func @buffers(%x: memref<8xf32>, %y: memref<8xf32>) {
  // expected-error @below {{expected ops on tensors, not on memrefs}}
  linalg.copy ins(%x : memref<8xf32>) outs(%y : memref<8xf32>)
  return
}

// -----

// expected-error @below {{elements of type complex<f32> are not supported}}
func.func @complex(%x: tensor<8xcomplex<f32>>) -> tensor<8xcomplex<f32>> {
  return %x : tensor<8xcomplex<f32>>
}

// -----

// expected-error @below {{fuse.symbol takes the sizes hint, min and max}}
func.func @misspelt(%n: index {fuse.symbol = {hnit = 8}}, %x: tensor<?xf32>) -> tensor<?xf32> {
  return %x : tensor<?xf32>
}

// -----

// expected-error @below {{fuse.shape must be a map from the symbols to a number for each dimension}}
func.func @no_symbol(%x: tensor<?xf32> {fuse.shape = affine_map<()[n] -> (n)>}) -> tensor<?xf32> {
  return %x : tensor<?xf32>
}
