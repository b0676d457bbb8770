# Enables CUDA if there is an nvcc, and says so if there is none.
include(CheckLanguage)

set(CMAKE_CUDA_ARCHITECTURES 80 90a-real CACHE STRING "Machine code for sm_80 and sm_90a, and PTX for later GPUs")
set(CMAKE_CUDA_STANDARD 20)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
set(CMAKE_CUDA_RUNTIME_LIBRARY Static)  # so the module imports where there is no driver

check_language(CUDA)
if(CMAKE_CUDA_COMPILER)
  enable_language(CUDA)
else()
  message(WARNING "nvcc was not found: jax_ops is built with its CPU kernels only.")
endif()
