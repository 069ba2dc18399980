// Every way to name a pass gives the same result.
// RUN: mlirfuse-opt %s --canonicalize --cse | FileCheck %s
// RUN: mlirfuse-opt -canonicalize="max-iterations=3 top-down=true" -cse < %s | FileCheck %s
// RUN: mlirfuse-opt %s --pass-pipeline='builtin.module(func.func(canonicalize{top-down}, cse))' | FileCheck %s
// RUN: mlirfuse-opt %s -p 'canonicalize,cse' -o %t && FileCheck %s < %t
// RUN: mlirfuse-opt %s --emit-bytecode | mlirfuse-opt --canonicalize --cse | FileCheck %s

// CHECK-LABEL: func.func @twice
// CHECK-NEXT: %[[SQUARE:.*]] = arith.muli %arg0, %arg0
// CHECK-NEXT: return %[[SQUARE]], %[[SQUARE]]
func.func @twice(%x: i32) -> (i32, i32) {
  %zero = arith.constant 0 : i32
  %same = arith.addi %x, %zero : i32
  %a = arith.muli %x, %same : i32
  %b = arith.muli %x, %x : i32
  return %a, %b : i32, i32
}
