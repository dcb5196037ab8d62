# Finds nvcc and CUTLASS: in their wheels first, then on the machine.
# Sets VOXCONV_WHY_NO_CUDA to the reason why the kernels cannot be built, or to nothing.

execute_process(
  COMMAND "${Python_EXECUTABLE}" -c "import sys; print(';'.join(filter(None, sys.path)), end='')"
  OUTPUT_VARIABLE python_path COMMAND_ERROR_IS_FATAL ANY)

find_path(CUTLASS_INCLUDE_DIR cutlass/cutlass.h
  HINTS ${python_path} ENV CUTLASS_PATH
  PATH_SUFFIXES cutlass_library/source/include include)

if(NOT CMAKE_CUDA_COMPILER AND DEFINED ENV{CUDACXX})
  get_filename_component(nvcc "$ENV{CUDACXX}" PROGRAM PROGRAM_ARGS nvcc_arguments)
else()
  find_program(VOXCONV_NVCC NAMES ${CMAKE_CUDA_COMPILER} nvcc
    HINTS ${python_path} PATH_SUFFIXES nvidia/cu13/bin)
  set(nvcc "${VOXCONV_NVCC}")
endif()
if(NOT nvcc)
  set(VOXCONV_WHY_NO_CUDA "nvcc was not found")
  return()
elseif(NOT CUTLASS_INCLUDE_DIR)
  set(VOXCONV_WHY_NO_CUDA "CUTLASS was not found")
  return()
elseif(NOT DEFINED ENV{CUDACXX})
  set(CMAKE_CUDA_COMPILER "${nvcc}" CACHE FILEPATH "The CUDA compiler")
endif()

# These go into the flags of the language, because CMake's own trial of the compiler needs them.
string(APPEND CMAKE_CUDA_FLAGS " -isystem \"${PROJECT_SOURCE_DIR}/cpp/cuda/glibc\"")
if(nvcc MATCHES "^(.*/nvidia/cu13)/bin/nvcc$")
  # The wheel's nvcc searches lib64 for the runtime, but the wheel has only lib.
  string(APPEND CMAKE_CUDA_FLAGS " -L\"${CMAKE_MATCH_1}/lib\"")
endif()

# If that trial fails, the whole build does. So ours comes first.
separate_arguments(flags NATIVE_COMMAND "${nvcc_arguments} $ENV{CUDAFLAGS} ${CMAKE_CUDA_FLAGS}")
if(CMAKE_CUDA_HOST_COMPILER OR DEFINED ENV{CUDAHOSTCXX})
  set(host_compilers $ENV{CUDAHOSTCXX} ${CMAKE_CUDA_HOST_COMPILER})
  list(GET host_compilers 0 host_compiler)
  list(APPEND flags -ccbin "${host_compiler}")
endif()
set(trial "${PROJECT_BINARY_DIR}/CMakeFiles/nvcc_trial.cu")
file(WRITE "${trial}" "#include <cmath>\n#include <string>\n__global__ void kernel() {}\n")
execute_process(COMMAND "${nvcc}" ${flags} -std=c++17 -arch=sm_80 -c "${trial}" -o "${trial}.o"
  RESULT_VARIABLE status OUTPUT_VARIABLE output ERROR_VARIABLE output)
if(NOT status EQUAL 0)
  string(REGEX MATCH "(error|fatal) *:[^\n]*" first_error "${output}")
  if(NOT first_error)
    string(REGEX MATCH "[^\n]+" first_error "${output}\n${status}")
  endif()
  set(VOXCONV_WHY_NO_CUDA "nvcc does not work on this machine (${first_error})")
  return()
endif()

set(VOXCONV_WHY_NO_CUDA "")
file(STRINGS "${CUTLASS_INCLUDE_DIR}/cutlass/version.h" version_lines
  REGEX "^#define CUTLASS_(MAJOR|MINOR|PATCH) ")
string(REGEX MATCHALL "[0-9]+" version_parts "${version_lines}")
list(JOIN version_parts "." CUTLASS_VERSION)
