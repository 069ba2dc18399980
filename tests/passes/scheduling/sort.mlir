// One sweep puts the row into a sorted slot, and the next gets it from there.
// RUN: mlirfuse-opt %s -p 'fusion, fuse-plan{target=cpu}, fuse-tile' | FileCheck %s
// CHECK: %[[SLOT:.*]] = "fuse.alloc"() {sorted, space = "cache"}
// CHECK: "fuse.put"({{.*}}, %[[SLOT]])
// CHECK: "fuse.sweep"
// CHECK: "fuse.get"(%[[SLOT]])
// CHECK: "fuse.store"

// A GPU's threads exchange their keys.
// RUN: mlirfuse-opt %s --gpu=target=sm_90 --emit=ptx | FileCheck %s --check-prefix=GPU
// GPU: shfl.sync.bfly

!keys = tensor<8x100xf32>
func.func @sort(%keys: !keys) -> !keys {
  %sorted = "fuse.sort"(%keys) {dimension = 1} : (!keys) -> !keys
  return %sorted : !keys
}
