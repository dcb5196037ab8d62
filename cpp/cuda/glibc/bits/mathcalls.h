// Wraps glibc's header of this name, which <math.h> includes once for each floating-point type.
//
// Since 2.42 it declares C23's rsqrt as noexcept, and the headers of CUDA before 13.2 declare their
// own without, which is an error. Here glibc's gets another name. Nothing of ours calls it.
#pragma GCC system_header

// glibc looks up a macro for each function's vector variants, by the function's name.
#define __DECL_SIMD_glibc_rsqrt
#define __DECL_SIMD_glibc_rsqrtf
#define __DECL_SIMD_glibc_rsqrtl
#define __DECL_SIMD_glibc_rsqrtf16
#define __DECL_SIMD_glibc_rsqrtf32
#define __DECL_SIMD_glibc_rsqrtf64
#define __DECL_SIMD_glibc_rsqrtf128
#define __DECL_SIMD_glibc_rsqrtf32x
#define __DECL_SIMD_glibc_rsqrtf64x
#define __DECL_SIMD_glibc_rsqrtf128x

#define rsqrt glibc_rsqrt
#include_next <bits/mathcalls.h>
#undef rsqrt
