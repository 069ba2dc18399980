// Blocks that wait for each other get a cooperative launch and a cleared workspace, in which each
// combine has its own offset. The cached row lies after the scratch in shared memory.
// RUN: mlirfuse-opt %s -p 'fusion, fuse-plan{target=sm_90 plan="reorder(0, 1) merge(rows=1) split(rows=2) vectorize(swept, 4) bind(lanes=64) rfactor(parts) compute_at(shared)"}, fuse-split, schedule' --mlir-print-local-scope -o %t
// RUN: FileCheck %s --check-prefix=GPU < %t
// GPU: "fuse.launch"
// GPU-NEXT: "fuse.parallel"
// GPU: "fuse.alloc"() {offset = affine_map<() -> (784)>, pitch = 2048 : i64, space = "shared"}
// GPU: "fuse.combine"({{.*}}) {scope = "grid"}
// GPU: "fuse.combine"({{.*}}) {offset = affine_map<()[s0] -> (s0 * 512)>, scope = "grid"}
// GPU: }) {blocks = affine_map<()[s0, s1] -> (s0 * s1)>, clears_workspace, cooperative,
// GPU-SAME: index_bits = 32 : i64, parameters = ["splits", "groups"], scratch = array<i64: 0, 512, 272>
// GPU-SAME: threads = 128 : i64, workspace_bytes = affine_map<()[s0] -> (s0 * 1024)>

// Threads share each row, so a kernel without the combine over the block would be wrong.
// RUN: sed -e '/%5 = "fuse.combine"/d' -e 's/"fuse.combine"(%5)/"fuse.combine"(%4)/' %t | not mlirfuse-opt --fuse-emit 2>&1 | FileCheck %s --check-prefix=UNCOMBINED
// UNCOMBINED: error: the state of each sweep must be combined over block, then grid

// Each thread of a CPU has room for one cached row, rounded up to a multiple of 64 elements.
// RUN: mlirfuse-opt %s -p 'fusion, fuse-plan{target=cpu plan="reorder(0, 1) merge(rows=1) vectorize(swept, 8) compute_at(cache)"}, schedule' --mlir-print-local-scope | FileCheck %s --check-prefix=CPU
// CPU: }) {index_bits = 32 : i64, thread_bytes = affine_map<() -> (4096)>}

// Without a launch there is no code, and there is no launch without loops.
// RUN: not mlirfuse-opt %s -p 'fusion, fuse-plan{target=cpu plan="reorder(0, 1) merge(rows=1) vectorize(swept, 8)"}, fuse-tile, fuse-emit' 2>&1 | FileCheck %s --check-prefix=MISSING
// MISSING: error: the kernel has no launch; run fuse-launch first
// RUN: not mlirfuse-opt %s -p 'fusion, fuse-plan{target=cpu plan="reorder(0, 1) merge(rows=1) vectorize(swept, 8)"}, fuse-launch' 2>&1 | FileCheck %s --check-prefix=EARLY
// EARLY: error: the kernel has no loops; run fuse-tile first

!rows = tensor<64x1000xf32>
func.func @softmax(%x: !rows) -> !rows {
  %y = linalg.softmax dimension(1) ins(%x : !rows) outs(%x : !rows) -> !rows
  return %y : !rows
}
