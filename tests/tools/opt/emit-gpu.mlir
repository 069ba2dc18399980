// RUN: mlirfuse-opt %s --lower-gpu --emit=ptx | FileCheck %s

// CHECK: .target sm_90
// CHECK: .entry first(
// CHECK: st.global
// CHECK: .target sm_90
// CHECK: .entry second(
module attributes {fuse.target = "sm_90", gpu.container_module} {
  gpu.module @first {
    gpu.func @first(%out: !llvm.ptr<1>, %x: f32) kernel {
      llvm.store %x, %out : f32, !llvm.ptr<1>
      gpu.return
    }
  }
  gpu.module @second {
    gpu.func @second() kernel {
      gpu.return
    }
  }
}
