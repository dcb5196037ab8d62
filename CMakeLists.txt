cmake_minimum_required(VERSION 3.25...4.1)
project(voxconv LANGUAGES CXX)

set(VOXCONV_CUDA AUTO CACHE STRING "Build the CUDA and emulator modules: ON, OFF or AUTO")
option(VOXCONV_WERROR "Treat warnings in voxconv's own C++ as errors" OFF)
option(VOXCONV_SANITIZE "Build the C++ with AddressSanitizer and UBSan" OFF)
option(VOXCONV_TESTING "Also build the programs that the tests need" OFF)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
# Hidden symbols let `_cuda`, `_emulator` and a framework's CUDA runtime live in one process.
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)

# What all of our own code is compiled with.
add_library(voxconv_options INTERFACE)
target_include_directories(voxconv_options INTERFACE cpp)
if(VOXCONV_WERROR)
  target_compile_options(voxconv_options INTERFACE
    "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Werror>"
    "$<$<COMPILE_LANGUAGE:CUDA>:-Werror=all-warnings;-Xcompiler=-Wall,-Wextra,-Werror>")
endif()

if(VOXCONV_SANITIZE)
  set(sanitizers -fsanitize=address,undefined -fno-sanitize-recover=all)
  target_compile_options(voxconv_options INTERFACE "$<$<COMPILE_LANGUAGE:CXX>:${sanitizers};-O1;-g1>")
  target_link_options(voxconv_options INTERFACE "$<HOST_LINK:-fsanitize=address;-fsanitize=undefined>")
  set(keep_symbols NOSTRIP)
endif()

function(voxconv_add_module name)
  # Each module binds the same class Op, so each has a type registry of its own.
  nanobind_add_module(${name} NB_DOMAIN voxconv${name} NB_SUPPRESS_WARNINGS ${keep_symbols} ${ARGN})
  target_link_libraries(${name} PRIVATE voxconv_options Threads::Threads)
  install(TARGETS ${name} LIBRARY DESTINATION voxconv)
endfunction()

add_subdirectory(cpp/cpu)

set(VOXCONV_WHY_NO_CUDA "VOXCONV_CUDA was ${VOXCONV_CUDA}")
if(VOXCONV_CUDA)
  include(cmake/CudaToolchain.cmake)
endif()

if(NOT VOXCONV_WHY_NO_CUDA)
  include(cmake/CudaArchitectures.cmake)
  set(CMAKE_CUDA_ARCHITECTURES "$ENV{CUDAARCHS}" CACHE STRING "The cards that get machine code")
  voxconv_choose_architectures("${CMAKE_CUDA_ARCHITECTURES}" VOXCONV_MACHINE_CODE)
  set(CMAKE_CUDA_ARCHITECTURES OFF)  # CMake would compile a PTX of its own for each.
  set(CMAKE_CUDA_STANDARD 17)
  # The kernels link against either the CUDA runtime or the emulator, so neither is implied.
  set(CMAKE_CUDA_RUNTIME_LIBRARY None)
  enable_language(CUDA)
  add_subdirectory(cpp/cuda)
  add_subdirectory(cpp/emulator)
  if(VOXCONV_TESTING)
    add_subdirectory(tests/native)
  endif()
elseif(VOXCONV_CUDA AND NOT VOXCONV_CUDA STREQUAL "AUTO")
  message(FATAL_ERROR "VOXCONV_CUDA is ${VOXCONV_CUDA}, but ${VOXCONV_WHY_NO_CUDA}")
else()
  message(WARNING "Building without `cuda` and `emulator`, because ${VOXCONV_WHY_NO_CUDA}")
  # pip hides that warning, so `voxconv info` repeats it.
  file(WRITE "${PROJECT_BINARY_DIR}/_why_no_cuda.txt" "${VOXCONV_WHY_NO_CUDA}")
  install(FILES "${PROJECT_BINARY_DIR}/_why_no_cuda.txt" DESTINATION voxconv)
endif()
