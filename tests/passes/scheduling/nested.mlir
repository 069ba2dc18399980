// A reduction inside another: for each query, the largest of its dot products with the keys.
// RUN: mlirfuse-opt %s -p 'fuse-launch, fuse-emit' | FileCheck %s

// The inner sum is a loop of its own inside the loop over the keys.
// CHECK: llvm.func @best_worker
// CHECK: scf.for
// CHECK: arith.mulf
// CHECK-NEXT: arith.addf
// CHECK-NEXT: scf.yield

#all = affine_map<(i, j, k) -> (i, j, k)>
#none = affine_map<(i, j, k) -> ()>
!terms = tensor<?x?x?xf32>

func.func @best(%queries: memref<70xf32> {fuse.size = affine_map<() -> (70)>},
    %keys: memref<315xf32> {fuse.size = affine_map<() -> (315)>},
    %out: memref<10xf32> {fuse.size = affine_map<() -> (10)>})
    attributes {fuse.axes = affine_map<() -> (10, 45, 7)>, fuse.kept = 1 : i64,
                fuse.plan = "reorder(0, 1) merge(rows=1)", fuse.size_class = "64 tail 0", fuse.reason = ""} {
  %zero = arith.constant 0.0 : f32
  %lowest = arith.constant 0xFF800000 : f32
  "fuse.parallel"() ({
  ^bb0(%rows: index):
    %maxima = "fuse.sweep"() ({
    ^bb0(%columns: index):
      %sums = "fuse.sweep"() ({
      ^bb0(%depth: index):
        %query = "fuse.load"(%queries) {guards = #none, map = affine_map<(i, j, k) -> (i * 7 + k)>} : (memref<70xf32>) -> !terms
        %key = "fuse.load"(%keys) {guards = #none, map = affine_map<(i, j, k) -> (k * 45 + j)>} : (memref<315xf32>) -> !terms
        %empty = tensor.empty(%rows, %columns, %depth) : !terms
        %terms = linalg.generic {indexing_maps = [#all, #all, #all], iterator_types = ["parallel", "parallel", "parallel"]}
            ins(%query, %key : !terms, !terms) outs(%empty : !terms) {
        ^bb0(%x: f32, %y: f32, %unused: f32):
          %term = arith.mulf %x, %y : f32
          linalg.yield %term : f32
        } -> !terms
        %room = tensor.empty(%rows, %columns) : tensor<?x?xf32>
        %zeros = linalg.fill ins(%zero : f32) outs(%room : tensor<?x?xf32>) -> tensor<?x?xf32>
        %sum = linalg.reduce { arith.addf } ins(%terms : !terms) outs(%zeros : tensor<?x?xf32>) dimensions = [2]
        "fuse.accumulate"(%sum) : (tensor<?x?xf32>) -> ()
      }) {axes = array<i64: 2>} : () -> !fuse.state
      %dots = "fuse.result"(%sums) {position = 0 : i64} : (!fuse.state) -> tensor<?x?xf32>
      %room = tensor.empty(%rows) : tensor<?xf32>
      %starts = linalg.fill ins(%lowest : f32) outs(%room : tensor<?xf32>) -> tensor<?xf32>
      %maximum = linalg.reduce { arith.maximumf } ins(%dots : tensor<?x?xf32>) outs(%starts : tensor<?xf32>) dimensions = [1]
      "fuse.accumulate"(%maximum) : (tensor<?xf32>) -> ()
    }) {axes = array<i64: 1>, fastest} : () -> !fuse.state
    %best = "fuse.result"(%maxima) {position = 0 : i64} : (!fuse.state) -> tensor<?xf32>
    "fuse.store"(%best, %out) {guards = affine_map<(i) -> ()>, map = affine_map<(i) -> (i)>} : (tensor<?xf32>, memref<10xf32>) -> ()
  }) {axes = array<i64: 0>} : () -> ()
  return
}
