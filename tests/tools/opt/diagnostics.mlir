// RUN: mlirfuse-opt %s --split-input-file --verify-diagnostics | FileCheck %s

func.func @undeclared() -> i32 {
  return %x : i32 // expected-error {{use of undeclared SSA value name}}
}

// -----

// expected-note @below {{prior use here}}
func.func @mistyped(%x: i32) {
  // expected-error-re @+1 {{expects different type than prior uses: '{{i[0-9]+}}' vs 'i32'}}
  %sum = arith.addi %x, %x : i64
  return
}

// -----

func.func @fuse_dialect_is_verified(%x: i32) {
  %index = "fuse.checked_index"(%x, %x) : (i32, i32) -> i64
  // expected-error @above {{expected 'i64' but got 'i32'}}
  return
}

// -----

// CHECK: func.func @sound
func.func @sound() {
  return
}
