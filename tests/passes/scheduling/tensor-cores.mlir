// For each query, the largest of its products with the keys. A GPU nests the product in the maximum.
// RUN: mlirfuse-opt %s -p 'fuse-group{target=sm_90}' | FileCheck %s
// CHECK: memref.alloc
// CHECK-NOT: memref.alloc

// A warp's tile is in fragments, and the keys pass through shared memory.
// RUN: mlirfuse-opt %s -p 'fuse-group{target=sm_90}, fuse-plan{target=sm_90}, fuse-split, schedule' | FileCheck %s --check-prefix=TILES
// TILES: "fuse.stage"{{.*}}space = "shared"
// TILES: register_tile

// RUN: mlirfuse-opt %s --gpu=target=sm_90 --emit=ptx | FileCheck %s --check-prefix=PTX
// PTX: cp.async
// PTX: ldmatrix
// PTX: mma.sync.aligned.m16n8k16

!scores = tensor<4096x1024xf32>
func.func @best(%queries: tensor<4096x64xbf16>, %keys: tensor<1024x64xbf16>) -> tensor<4096xf32> {
  %zero = arith.constant 0.0 : f32
  %lowest = arith.constant 0xFF800000 : f32
  %empty = tensor.empty() : !scores
  %zeros = linalg.fill ins(%zero : f32) outs(%empty : !scores) -> !scores
  %scores = linalg.generic {
      indexing_maps = [affine_map<(i, j, k) -> (i, k)>, affine_map<(i, j, k) -> (j, k)>, affine_map<(i, j, k) -> (i, j)>],
      iterator_types = ["parallel", "parallel", "reduction"]}
      ins(%queries, %keys : tensor<4096x64xbf16>, tensor<1024x64xbf16>) outs(%zeros : !scores) {
  ^bb0(%query: bf16, %key: bf16, %sum: f32):
    %left = arith.extf %query : bf16 to f32
    %right = arith.extf %key : bf16 to f32
    %term = arith.mulf %left, %right fastmath<contract> : f32
    %more = arith.addf %term, %sum : f32
    linalg.yield %more : f32
  } -> !scores
  %room = tensor.empty() : tensor<4096xf32>
  %start = linalg.fill ins(%lowest : f32) outs(%room : tensor<4096xf32>) -> tensor<4096xf32>
  %best = linalg.reduce { arith.maximumf } ins(%scores : !scores) outs(%start : tensor<4096xf32>) dimensions = [1]
  return %best : tensor<4096xf32>
}
