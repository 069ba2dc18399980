// Two rows that lie 32 apart become sibling reductions, and the vector is read once for both.
// RUN: mlirfuse-opt %s -p 'fusion, fuse-plan{target=cpu plan="reorder(0, 1) merge(rows=1) jam(2)"}, fuse-jam' --mlir-print-local-scope | FileCheck %s
// CHECK: fuse.axes = affine_map<() -> (32, 100)>
// CHECK-SAME: fuse.plan = "reorder(0, 1) merge(rows=1) vectorize
// CHECK: "fuse.load"(%arg0) {{.*}} (d0 * 100 + d1)
// CHECK: "fuse.load"(%arg1)
// CHECK-NOT: "fuse.load"(%arg1)
// CHECK-COUNT-2: linalg.reduce
// CHECK: "fuse.store"{{.*}}guards = affine_map<(d0) -> ()>, map = affine_map<(d0) -> (d0)>
// The row past the end stores nothing.
// CHECK: "fuse.store"{{.*}}guards = affine_map<(d0) -> (-d0 + 30)>

// RUN: not mlirfuse-opt %s -p 'fusion, fuse-plan{target=sm_90 plan="reorder(0, 1) merge(rows=1) jam(2) bind(lanes=32)"}' 2>&1 | FileCheck %s --check-prefix=GPU
// GPU: error: {{.*}} jam is for the CPU

func.func @matvec(%m: tensor<63x100xf32>, %v: tensor<100xf32>) -> tensor<63xf32> {
  %zeros = arith.constant dense<0.0> : tensor<63xf32>
  %y = linalg.matvec ins(%m, %v : tensor<63x100xf32>, tensor<100xf32>) outs(%zeros : tensor<63xf32>) -> tensor<63xf32>
  return %y : tensor<63xf32>
}
