cmake_minimum_required(VERSION 3.18)
project(tideloop_native LANGUAGES CXX)

set(SANITIZE "" CACHE STRING "A value for -fsanitize, such as address or thread")
set(KERNELS "portable;avx512_emulated;avx2;avx512_vnni;avx512" CACHE STRING "The instruction sets to build")
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

# The compiler may not fuse a multiply and an add by itself: rounding would depend on the loop's shape.
add_compile_options(-ffp-contract=off -fno-math-errno -fno-strict-aliasing)
if(SANITIZE)
  add_compile_options(-fsanitize=${SANITIZE} -fno-sanitize-recover=all -O1 -g1)
  add_link_options(-fsanitize=${SANITIZE})
endif()

add_library(runtime OBJECT decoder.cpp dispatch.cpp encoder.cpp experts.cpp lora.cpp matrix.cpp sampler.cpp thread_pool.cpp weights.cpp)
target_compile_options(runtime PRIVATE -Wall -Wextra)
set(objects $<TARGET_OBJECTS:runtime>)

# One source file, compiled once for each instruction set.
macro(add_kernels name)
  if(${name} IN_LIST KERNELS)
    add_library(${name} OBJECT kernels/kernels.cpp)
    target_compile_definitions(${name} PRIVATE KERNELS_NAME=${name})
    target_compile_options(${name} PRIVATE -Wall -Wextra -Wno-psabi ${ARGN})
    set_property(SOURCE dispatch.cpp APPEND PROPERTY COMPILE_DEFINITIONS HAS_${name})
    list(APPEND objects $<TARGET_OBJECTS:${name}>)
  endif()
endmacro()

add_kernels(portable)
add_kernels(avx512_emulated -DEMULATE_AVX512 -O1)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_kernels(avx2 -DUSE_AVX2 -mavx2 -mfma -mf16c -mtune=znver2)
  set(wide -DUSE_AVX512 -mfma -mf16c -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512vnni -mprefer-vector-width=512)
  add_kernels(avx512_vnni ${wide} -mtune=icelake-server)
  add_kernels(avx512 ${wide} -DUSE_BFLOAT16 -mavx512bf16 -mtune=znver3)
endif()

# Without SKBUILD or nanobind_DIR, only the objects are built: enough to check a cross compiler.
if(SKBUILD OR nanobind_DIR)
  find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
  find_package(nanobind CONFIG REQUIRED)
  find_package(Threads REQUIRED)
  nanobind_add_module(_native module.cpp ${objects})
  target_link_libraries(_native PRIVATE Threads::Threads)
  install(TARGETS _native LIBRARY DESTINATION engine/backends/cpu)
endif()
