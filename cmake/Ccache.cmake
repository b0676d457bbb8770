# Uses ccache where it is installed. Paths are made relative, so that clones and sdists share its results.
find_program(ccache ccache NO_CACHE)
foreach(language CXX CUDA)
  if(ccache AND NOT CMAKE_${language}_COMPILER_LAUNCHER AND NOT DEFINED ENV{CMAKE_${language}_COMPILER_LAUNCHER})
    set(CMAKE_${language}_COMPILER_LAUNCHER ${CMAKE_COMMAND} -E env CCACHE_BASEDIR=${PROJECT_SOURCE_DIR} ${ccache})
  endif()
endforeach()
