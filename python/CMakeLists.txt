# Development.SABIModule needs CMake 3.26; the plain module with the same macro is equivalent.
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)

file(GLOB sources CONFIGURE_DEPENDS native/*.c)
Python_add_library(_native MODULE ${sources})
set_target_properties(_native PROPERTIES SUFFIX ".abi3.so")
target_compile_definitions(_native PRIVATE Py_LIMITED_API=0x030B0000 PY_SSIZE_T_CLEAN)
target_include_directories(_native PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(_native PRIVATE tensorferry_static)
# Keep our copy of the library apart from any libtensorferry.so in the same process.
target_link_options(_native PRIVATE "LINKER:--exclude-libs,ALL")

install(TARGETS _native LIBRARY DESTINATION tensorferry)
# The licences of the libraries that a released wheel bundles.
if(FERRY_NOTICES)
  install(DIRECTORY ${FERRY_NOTICES}/ DESTINATION ${SKBUILD_METADATA_DIR}/licenses)
endif()
# What Python runs at start-up.
file(GLOB start_up_files CONFIGURE_DEPENDS *.pth *.py)
install(FILES ${start_up_files} DESTINATION .)
