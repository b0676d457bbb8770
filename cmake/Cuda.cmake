# Enables CUDA if there is an nvcc, and says so if there is none. The environment variable JAX_OPS_NVCC chooses:
#   auto (or unset)  $CUDACXX, or the first nvcc on PATH, in $CUDA_HOME or in /usr/local/cuda
#   wheels           NVIDIA's wheels, which pyproject.toml then adds to the build's requirements
#   none             CPU kernels only

set(CMAKE_CUDA_ARCHITECTURES 80 90a-real CACHE STRING "Machine code for sm_80 and sm_90a, and PTX for later GPUs")
set(CMAKE_CUDA_STANDARD 20)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
set(CMAKE_CUDA_RUNTIME_LIBRARY Static)  # so the module imports where there is no driver

set(choice "$ENV{JAX_OPS_NVCC}")
set(remedy "To get nvcc from wheels, install with JAX_OPS_NVCC=wheels in the environment.")
if(NOT choice MATCHES "^(|auto|wheels|none)$")
  message(FATAL_ERROR "JAX_OPS_NVCC must be auto, wheels or none, got '${choice}'")
elseif(choice STREQUAL "wheels")
  execute_process(
    COMMAND ${Python_EXECUTABLE} -c
      "import importlib.metadata as m; print(m.distribution('nvidia-cuda-nvcc').locate_file('nvidia/cu13'), end='')"
    OUTPUT_VARIABLE toolkit COMMAND_ERROR_IS_FATAL ANY)
  set(CMAKE_CUDA_COMPILER ${toolkit}/bin/nvcc)
  set(CMAKE_CUDA_FLAGS_INIT -L${toolkit}/lib)  # nvcc looks in lib64, which the wheels lack
elseif(NOT choice STREQUAL "none" AND NOT CMAKE_CUDA_COMPILER)
  find_program(nvcc NAMES $ENV{CUDACXX} nvcc PATHS ENV CUDA_HOME /usr/local/cuda PATH_SUFFIXES bin NO_CACHE)
  if(nvcc)
    set(CMAKE_CUDA_COMPILER ${nvcc})
  endif()
endif()

if(CMAKE_CUDA_COMPILER)
  execute_process(COMMAND ${CMAKE_CUDA_COMPILER} --version OUTPUT_VARIABLE banner)
  if(banner MATCHES "release ([0-9.]+)" AND CMAKE_MATCH_1 VERSION_LESS 12.5)
    message(FATAL_ERROR "${CMAKE_CUDA_COMPILER} is CUDA ${CMAKE_MATCH_1}, and jax_ops needs 12.5 or later. ${remedy}")
  endif()
  enable_language(CUDA)
else()
  set(notice "jax_ops is built with its CPU kernels only, because it has no nvcc. ${remedy}")
  message(WARNING ${notice})
  # pip hides the output of a build that succeeds, so tell the terminal too, if there is one.
  execute_process(COMMAND sh -c "printf '\\n%s\\n' \"$0\" > /dev/tty" ${notice} ERROR_QUIET)
endif()
