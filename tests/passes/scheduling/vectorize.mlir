// The CPU masks a row's last vector, and keeps a state for each lane until the sweep ends.
// RUN: mlirfuse-opt %s -p 'fusion, fuse-plan{target=cpu plan="reorder(0, 1) merge(rows=1) vectorize(swept, 8, streaming)"}, fuse-tile, fuse-vectorize' | FileCheck %s --check-prefix=CPU
// CPU: }) {axes = array<i64: 1>, edges = "tail", fastest, vector = 8 : i64}
// CPU-NEXT: "fuse.combine"({{.*}}) {scope = "lanes"}
// CPU: "fuse.store"{{.*}} streaming

// The rows have an odd width, so a GPU shifts its vectors to the aligned addresses of the store.
// RUN: mlirfuse-opt %s -p 'fusion, fuse-plan{target=sm_90 plan="reorder(0, 1) merge(rows=1) vectorize(swept, 4) bind(lanes=64)"}, fuse-tile, fuse-vectorize' | FileCheck %s --check-prefix=GPU
// GPU: "fuse.load"{{.*}} alignment = 4
// GPU: }) {anchor = 1 : i64, axes = array<i64: 1>, edges = "shifted", fastest, vector = 4 : i64}
// GPU-NOT: fuse.combine
// GPU: "fuse.store"{{.*}} alignment = 4

// Across the rows, each lane has a row of its own.
// RUN: mlirfuse-opt %s -p 'fusion, fuse-plan{target=cpu plan="reorder(0, 1) merge(rows=1) vectorize(rows, 8)"}, fuse-tile, fuse-vectorize' | FileCheck %s --check-prefix=ACROSS
// ACROSS: }) {axes = array<i64: 1>}
// ACROSS-NOT: fuse.combine
// ACROSS: }) {axes = array<i64: 0>, edges = "tail", fastest, {{.*}}vector = 8 : i64}

// RUN: mlirfuse-opt %S/gemm.mlir -p 'fuse-plan{target=cpu:isa=avx512}, fuse-tile, fuse-vectorize' | FileCheck %s --check-prefix=PRODUCT
// PRODUCT: register_tile = array<i64: 8, 3>, vector = 16 : i64}

!rows = tensor<64x1001xf32>
func.func @softmax(%x: !rows) -> !rows {
  %y = linalg.softmax dimension(1) ins(%x : !rows) outs(%x : !rows) -> !rows
  return %y : !rows
}
