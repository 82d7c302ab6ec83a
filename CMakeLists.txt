cmake_minimum_required(VERSION 3.20)
project(tokenize_pass LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)
find_package(Threads REQUIRED)

# Handlers load on no jaxlib that is older than the headers they were built with, so the module records that version.
if(NOT JAXLIB_DIR)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c
            "import importlib.util; print(importlib.util.find_spec('jaxlib').submodule_search_locations[0])"
    OUTPUT_VARIABLE JAXLIB_DIR OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
endif()
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c "import runpy, sys; print(runpy.run_path(sys.argv[1])['__version__'])"
          "${JAXLIB_DIR}/version.py"
  OUTPUT_VARIABLE JAXLIB_VERSION OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)

file(GLOB_RECURSE SOURCES CONFIGURE_DEPENDS native/*.cc)
pybind11_add_module(_native NO_EXTRAS ${SOURCES})
target_include_directories(_native PRIVATE native)
target_include_directories(_native SYSTEM PRIVATE "${JAXLIB_DIR}/include")
target_compile_definitions(_native PRIVATE JAXLIB_VERSION="${JAXLIB_VERSION}")
target_compile_options(_native PRIVATE -Wall -Wextra)
target_link_libraries(_native PRIVATE Threads::Threads ${CMAKE_DL_LIBS})

install(TARGETS _native LIBRARY DESTINATION tokenize_pass/backend)
