cmake_minimum_required(VERSION 3.26)
project(jax_ops LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module OPTIONAL_COMPONENTS Development.SABIModule)
find_package(nanobind CONFIG REQUIRED)
if(NOT XLA_INCLUDE_DIR)
  execute_process(
    COMMAND ${Python_EXECUTABLE} -c "import jaxlib; print(jaxlib.__path__[0] + '/include', end='')"
    OUTPUT_VARIABLE jaxlib_headers COMMAND_ERROR_IS_FATAL ANY)
  # Copied, because an isolated build has jaxlib in a new place each time, which would defeat ccache.
  set(XLA_INCLUDE_DIR ${PROJECT_BINARY_DIR}/include)
  file(COPY ${jaxlib_headers}/xla/ffi DESTINATION ${XLA_INCLUDE_DIR}/xla)
endif()
include(cmake/Ccache.cmake)
include(cmake/Cuda.cmake)

# A source file's name says how it is compiled, so a new op never touches this file:
#   *_loops.cc  functors for common/loops.h: CUDA where there is nvcc, plain C++ elsewhere
#   *_sm90.cu   Hopper only
file(GLOB host_sources CONFIGURE_DEPENDS ffi/*/*.cc)
file(GLOB loop_sources CONFIGURE_DEPENDS ffi/*/*_loops.cc)
file(GLOB cuda_sources CONFIGURE_DEPENDS ffi/*/*.cu)
file(GLOB hopper_sources CONFIGURE_DEPENDS ffi/*/*_sm90.cu)
list(FILTER cuda_sources EXCLUDE REGEX "_sm90\\.cu$")

nanobind_add_module(_extension STABLE_ABI ffi/module.cc)
target_include_directories(_extension PRIVATE ffi)
install(TARGETS _extension LIBRARY DESTINATION jax_ops)

# Object libraries, because handlers register themselves and a static library would drop them.
function(add_kernels name)
  add_library(${name} OBJECT ${ARGN})
  target_include_directories(${name} PRIVATE ffi)
  target_include_directories(${name} SYSTEM PRIVATE ${XLA_INCLUDE_DIR})
  target_compile_definitions(${name} PRIVATE JAX_OPS_CUDA=$<BOOL:${CMAKE_CUDA_COMPILER}>)
  target_compile_options(${name} PRIVATE
    $<$<COMPILE_LANGUAGE:CXX>:-Wall -Wextra -Wno-psabi -Wno-missing-field-initializers -ffp-contract=fast -fno-math-errno>
    $<$<COMPILE_LANGUAGE:CUDA>:--extended-lambda --expt-relaxed-constexpr>)
  target_link_libraries(_extension PRIVATE ${name})
endfunction()

add_kernels(kernels ${host_sources})
if(CMAKE_CUDA_COMPILER)
  target_sources(kernels PRIVATE ${cuda_sources})
  set_source_files_properties(${loop_sources} PROPERTIES LANGUAGE CUDA)
  if(hopper_sources)
    add_kernels(hopper_kernels ${hopper_sources})
    set_target_properties(hopper_kernels PROPERTIES CUDA_ARCHITECTURES 90a-real)
  endif()
endif()
