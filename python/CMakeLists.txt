# Development.SABIModule needs CMake 3.26; the plain module with the same macro is equivalent.
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)

Python_add_library(_native MODULE
  native/arguments.c
  native/borrow.c
  native/borrow_dlpack.c
  native/buffer.c
  native/engine.c
  native/errors.c
  native/file.c
  native/mailbox.c
  native/module.c
  native/request.c
  native/transfer.c
  native/waiting.c)
set_target_properties(_native PROPERTIES SUFFIX ".abi3.so")
target_compile_definitions(_native PRIVATE Py_LIMITED_API=0x030B0000 PY_SSIZE_T_CLEAN)
target_link_libraries(_native PRIVATE tensorferry_static)
# Keep our copy of the library apart from any libtensorferry.so in the same process.
target_link_options(_native PRIVATE "LINKER:--exclude-libs,ALL")

install(TARGETS _native LIBRARY DESTINATION tensorferry)
