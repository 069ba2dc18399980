// One kernel gives the result its first contents, and a second folds the values into it.
// RUN: mlirfuse-opt %s -p 'fusion' --mlir-print-local-scope | FileCheck %s
// CHECK: "fuse.store"
// CHECK: "fuse.update"
// CHECK: map = affine_map<(d0, d1, d2) -> (d1 + d2 * 16)>
// CHECK: %[[RESULT:.*]] = memref.alloc
// CHECK-NEXT: call {{.*}}, %[[RESULT]])
// CHECK-NEXT: call {{.*}}, %[[RESULT]])

// A CPU gives each row to the thread that owns its destination, and a GPU uses atomics.
// RUN: mlirfuse-opt %s -p 'fusion, fuse-plan{target=cpu}, schedule' | FileCheck %s --check-prefix=CPU
// CPU: "fuse.update"
// CPU: axes = array<i64: 0>, pooled, routed
// RUN: mlirfuse-opt %s --gpu=target=sm_90 --emit=ptx | FileCheck %s --check-prefix=GPU
// GPU: {{(atom|red).*global.*}}.add.v4.f32

!values = tensor<1000x16xf32>
!indices = tensor<1000x16xi64>
!totals = tensor<50x16xf32>
func.func @index_add(%totals: !totals, %rows: tensor<1000xi64>, %values: !values) -> !totals {
  %indices = "fuse.view"(%rows) {map = affine_map<(i, j) -> (i)>, guards = affine_map<(i, j) -> ()>, shape = affine_map<() -> (1000, 16)>} : (tensor<1000xi64>) -> !indices
  %sums = "fuse.scatter"(%values, %indices, %totals) ({
  ^bb0(%a: f32, %b: f32):
    %sum = arith.addf %a, %b : f32
    "fuse.yield"(%sum) : (f32) -> ()
  }) {map = affine_map<(i, j, row) -> (row, j)>, guards = affine_map<(i, j, row) -> ()>, identity = [0.0 : f32]} : (!values, !indices, !totals) -> !totals
  return %sums : !totals
}
