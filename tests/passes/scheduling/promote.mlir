// The row is loaded once, and the exponentials are computed once.
// RUN: mlirfuse-opt %s -p 'fusion, fuse-plan{target=sm_90 plan="reorder(0, 1) merge(rows=1) vectorize(swept, 4) unroll(2) bind(lanes=128) compute_at(registers)"}, fuse-split, fuse-tile, fuse-distribute, fuse-vectorize, fuse-promote' | FileCheck %s --check-prefix=REGISTERS
// REGISTERS-COUNT-2: "fuse.alloc"() {space = "registers"}
// REGISTERS: "fuse.load"
// REGISTERS: "fuse.put"
// REGISTERS: fastest, once,
// REGISTERS-NOT: "fuse.load"
// REGISTERS: "fuse.get"
// REGISTERS: math.exp
// REGISTERS-NOT: {{fuse.load|math.exp}}
// REGISTERS: "fuse.store"

// A sweep of its own copies the operand to shared memory, and the other three read it there.
// RUN: mlirfuse-opt %s -p 'fusion, fuse-plan{target=sm_90 plan="reorder(0, 1) merge(rows=1) vectorize(swept, 4) bind(lanes=64) compute_at(shared)"}, fuse-split, fuse-tile, fuse-distribute, fuse-vectorize, fuse-promote' | FileCheck %s --check-prefix=SHARED
// SHARED: %[[SLOT:.*]] = "fuse.alloc"() {space = "shared"}
// SHARED: %[[ROW:.*]] = "fuse.load"
// SHARED-NEXT: "fuse.put"(%[[ROW]], %[[SLOT]])
// SHARED-NEXT: }) {axes = array<i64: 1>
// SHARED-COUNT-3: "fuse.get"(%[[SLOT]])

// Where one tile covers a split, a split scan needs just one sweep.
// RUN: mlirfuse-opt %s -p 'fusion, fuse-plan{target=sm_90 plan="reorder(0, 1) merge(rows=1) vectorize(swept, 4) bind(lanes=64) rfactor(parts) compute_at(registers)"}, fuse-split, fuse-tile, fuse-distribute, fuse-vectorize, fuse-promote' | FileCheck %s --check-prefix=SCAN
// SCAN: }) {axes = array<i64: 0>, groups = #{{.*}}, lookahead,
// SCAN-LABEL: func.func @fused_1(
// SCAN-NOT: linalg.reduce
// SCAN: }) {chained,

// The CPU caches only what is costly to compute again.
// RUN: mlirfuse-opt %s -p 'fusion, fuse-plan{target=cpu plan="reorder(0, 1) merge(rows=1) vectorize(swept, 8) compute_at(cache)"}, fuse-split, fuse-tile, fuse-distribute, fuse-vectorize, fuse-promote' | FileCheck %s --check-prefix=CACHE
// CACHE: %[[SLOT:.*]] = "fuse.alloc"() {space = "cache"}
// CACHE: math.exp
// CACHE: "fuse.put"({{.*}}, %[[SLOT]])
// CACHE: "fuse.get"(%[[SLOT]])
// CACHE-NOT: {{fuse.load|math.exp}}
// CACHE: "fuse.store"

// RUN: mlirfuse-opt %S/gemm.mlir -p 'fuse-plan{target=cpu:isa=avx512}, fuse-split, fuse-tile, fuse-distribute, fuse-vectorize, fuse-promote' | FileCheck %s --check-prefix=PRODUCT
// PRODUCT: "fuse.stage"({{.*}}) {packing = "along-width", space = "cache"}
// PRODUCT: "fuse.stage"({{.*}}) {packing = "along-depth", space = "cache"}

// RUN: not mlirfuse-opt %S/gemm.mlir -p 'fuse-plan, fuse-tile, fuse-launch, fuse-emit' 2>&1 | FileCheck %s --check-prefix=UNPACKED
// UNPACKED: error: a product must be packed; run fuse-promote first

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
