// On the CPU. Each dependent reduction is a sweep, whose splits are combined over the grid. Threads
// and vectors are left to later passes.
// RUN: mlirfuse-opt %s -p 'fusion, fuse-plan{target=cpu plan="reorder(0, 1) merge(rows=1) vectorize(swept, 8) unroll(2) rfactor(parts)"}, fuse-split, fuse-tile' | FileCheck %s --check-prefix=CPU
// CPU-LABEL: func.func @fused_0(
// CPU: "fuse.parameter"() {name = "splits"}
// CPU: "fuse.parallel"
// CPU: %[[MAXIMA:.*]] = "fuse.sweep"()
// CPU-NOT: fuse.chunks
// CPU: arith.maximumf
// CPU: "fuse.accumulate"
// CPU-NEXT: }) {axes = array<i64: 1>, fastest, unroll = 2 : i64}
// CPU-NEXT: %[[ALL:.*]] = "fuse.combine"(%[[MAXIMA]]) {scope = "grid"}
// CPU-NEXT: "fuse.result"(%[[ALL]])
// CPU: "fuse.sweep"()
// CPU: "fuse.load"
// CPU: math.exp
// CPU: "fuse.combine"
// CPU: "fuse.sweep"()
// CPU: "fuse.store"
// CPU: }) {axes = array<i64: 0>, {{.*}}splits = #

// A split scan first sums each split, and then starts from the sum of the splits before its own.
// CPU-LABEL: func.func @fused_1(
// CPU: linalg.reduce
// CPU: %[[PREFIX:[0-9]+]] = "fuse.combine"({{.*}}) {audience = "prefix", scope = "grid"}
// CPU-NEXT: "fuse.sweep"(%[[PREFIX]])
// CPU: "fuse.scan"
// CPU: carry = 0

// On a GPU, the second sweep starts where the first ended. Blocks that wait for each other must be
// resident, so they loop over groups of rows.
// RUN: mlirfuse-opt %s -p 'fusion, fuse-plan{target=sm_90 plan="reorder(0, 1) merge(rows=1) vectorize(swept, 4) unroll(2) bind(lanes=64) rfactor(parts) compute_at(registers)"}, fuse-split, fuse-tile' | FileCheck %s --check-prefix=GPU
// GPU: "fuse.parameter"() {name = "groups"}
// GPU: }) {axes = array<i64: 1>, fastest, unroll = 2 : i64}
// GPU: }) {axes = array<i64: 1>, backwards, fastest, unroll = 2 : i64}
// GPU: }) {axes = array<i64: 0>, groups = #

// Without fuse-split, nothing is split.
// RUN: mlirfuse-opt %s -p 'fusion, fuse-plan{target=cpu plan="reorder(0, 1) merge(rows=1) vectorize(swept, 8) rfactor(parts)"}, fuse-tile' | FileCheck %s --check-prefix=UNSPLIT
// UNSPLIT: fuse.reason = "a pass of the plan was left out"
// UNSPLIT-NOT: splits
// UNSPLIT-NOT: fuse.combine

// A product has tiles of batch, rows and columns, and sweeps blocks of the depth.
// RUN: mlirfuse-opt %S/gemm.mlir -p 'fuse-plan{target=cpu:isa=avx512}, fuse-tile' | FileCheck %s --check-prefix=PRODUCT
// PRODUCT: "fuse.parameter"() {name = "block_depth"}
// PRODUCT: "fuse.parallel"
// PRODUCT-NEXT: ^bb0(%{{.*}}: index, %{{.*}}: index, %{{.*}}: index):
// PRODUCT: }) {axes = array<i64: 3>, block = #
// PRODUCT: "fuse.store"
// PRODUCT-NEXT: }) {axes = array<i64: 0, 1, 2>, block = #{{.*}}, fastest, register_tile = array<i64: 8, 3>}

// RUN: not mlirfuse-opt %s --fusion --fuse-tile 2>&1 | FileCheck %s --check-prefix=UNPLANNED
// UNPLANNED: error: the kernel has no plan; run fuse-plan first

!rows = tensor<64x1000xf32>
func.func @softmax(%x: !rows) -> !rows {
  %y = linalg.softmax dimension(1) ins(%x : !rows) outs(%x : !rows) -> !rows
  return %y : !rows
}

func.func @cumsum(%x: !rows) -> !rows {
  %y = "fuse.scan"(%x) ({
  ^bb0(%a: f32, %b: f32):
    %sum = arith.addf %a, %b : f32
    "fuse.yield"(%sum) : (f32) -> ()
  }) {dimension = 1 : i64, identity = [0.0 : f32]} : (!rows) -> !rows
  return %y : !rows
}
