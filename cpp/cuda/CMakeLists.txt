include("${PROJECT_SOURCE_DIR}/cmake/KernelTable.cmake")

# What any CUTLASS code needs to run both on a GPU and on the emulator, which reads the PTX.
add_library(voxconv_cutlass INTERFACE)
target_link_libraries(voxconv_cutlass INTERFACE voxconv_options)
target_include_directories(voxconv_cutlass SYSTEM INTERFACE "${CUTLASS_INCLUDE_DIR}")
set(targets ${VOXCONV_MACHINE_CODE} compute_80)
list(JOIN targets "," targets)
set(cuda_flags
  "--generate-code=arch=compute_80,code=[${targets}]"
  --no-compress
  --expt-relaxed-constexpr)
target_compile_options(voxconv_cutlass INTERFACE "$<$<COMPILE_LANGUAGE:CUDA>:${cuda_flags}>")

voxconv_instantiate_table("${PROJECT_SOURCE_DIR}/python/voxconv/_backends/cuda/kernels.txt" table)
add_library(voxconv_kernels OBJECT ${table} sm80/pitfalls.cu norm/norm.cu norm/statistics.cu
  norm/trilinear.cu)
target_link_libraries(voxconv_kernels PRIVATE voxconv_cutlass)
# With VOXCONV_WERROR, a register spill on any architecture fails the build.
target_compile_options(voxconv_kernels PRIVATE
  "$<$<COMPILE_LANGUAGE:CUDA>:-Xptxas=--warn-on-spills,--warn-on-local-memory-usage>")

# The static runtime lets the module load on a machine with no driver.
find_library(VOXCONV_CUDART cudart_static REQUIRED
  HINTS ${CMAKE_CUDA_IMPLICIT_LINK_DIRECTORIES} "${CMAKE_CUDA_COMPILER_TOOLKIT_ROOT}/lib")
voxconv_add_module(_cuda module.cpp)
target_link_libraries(_cuda PRIVATE voxconv_kernels "${VOXCONV_CUDART}" ${CMAKE_DL_LIBS} rt)
target_link_options(_cuda PRIVATE LINKER:--exclude-libs,ALL)
set_target_properties(_cuda PROPERTIES LINKER_LANGUAGE CXX)
string(REPLACE "," " " targets "${targets}")
target_compile_definitions(_cuda PRIVATE
  VOXCONV_TOOLCHAIN="nvcc ${CMAKE_CUDA_COMPILER_VERSION}, CUTLASS ${CUTLASS_VERSION}, for ${targets}")
