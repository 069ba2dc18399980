// A block takes 2 rows with 64 threads each. Their states are combined before the cluster's.
// RUN: mlirfuse-opt %s -p 'fusion, fuse-plan{target=sm_90 plan="reorder(0, 1) merge(rows=1) split(rows=2) bind(lanes=64, cluster=2)"}, fuse-split, fuse-tile, fuse-distribute' | FileCheck %s --check-prefix=GPU
// GPU: }) {axes = array<i64: 1>, fastest, threads = 64 : i64}
// GPU-NEXT: %[[BLOCK:.*]] = "fuse.combine"({{.*}}) {scope = "block"}
// GPU-NEXT: "fuse.combine"(%[[BLOCK]]) {scope = "cluster"}
// GPU: "fuse.store"
// GPU-NEXT: threads = 64
// GPU-NEXT: }) {axes = array<i64: 0>, cluster, splits = #{{.*}}, threads = 2 : i64}

// A CPU's threads take whole rows, and have nothing to combine.
// RUN: mlirfuse-opt %s -p 'fusion, fuse-plan{target=cpu plan="reorder(0, 1) merge(rows=1) vectorize(swept, 8)"}, fuse-tile, fuse-distribute' | FileCheck %s --check-prefix=CPU
// CPU-NOT: fuse.combine
// CPU: }) {axes = array<i64: 0>, pooled

// With the pass, a block's threads exchange their states. Without it, a block is one thread.
// RUN: mlirfuse-opt %s -p 'fusion, fuse-plan{target=sm_90 plan="reorder(0, 1) merge(rows=1) split(rows=2) vectorize(swept, 4) bind(lanes=64)"}, schedule, fuse-emit, lower-gpu' --emit=ptx | FileCheck %s --check-prefix=WITH
// WITH: .maxntid 128
// WITH: shfl.sync
// RUN: mlirfuse-opt %s -p 'fusion, fuse-plan{target=sm_90 plan="reorder(0, 1) merge(rows=1) split(rows=2) vectorize(swept, 4) bind(lanes=64)"}, fuse-tile, fuse-vectorize, fuse-promote, fuse-launch, fuse-emit, lower-gpu' --emit=ptx | FileCheck %s --check-prefix=WITHOUT
// WITHOUT: .maxntid 1{{$|,}}
// WITHOUT-NOT: shfl.sync

// RUN: not mlirfuse-opt %s -p 'fusion, fuse-plan{target=cpu plan="reorder(0, 1) merge(rows=1) vectorize(swept, 8)"}, fuse-distribute' 2>&1 | FileCheck %s --check-prefix=EARLY
// EARLY: error: the kernel has no loops; run fuse-tile first

!rows = tensor<64x1000xf32>
func.func @softmax(%x: !rows) -> !rows {
  %y = linalg.softmax dimension(1) ins(%x : !rows) outs(%x : !rows) -> !rows
  return %y : !rows
}
