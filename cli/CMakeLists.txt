find_package(Threads REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS *.c */*.c)
add_executable(tensorferry_cli ${sources})
set_target_properties(tensorferry_cli PROPERTIES
  OUTPUT_NAME tensorferry
  RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
# It links statically, so it shares the library's helpers for text, time and options.
target_include_directories(tensorferry_cli PRIVATE . ../src)
target_link_libraries(tensorferry_cli PRIVATE tensorferry_static Threads::Threads m)

if(SKBUILD)
  install(TARGETS tensorferry_cli DESTINATION ${SKBUILD_SCRIPTS_DIR})
else()
  install(TARGETS tensorferry_cli DESTINATION ${CMAKE_INSTALL_BINDIR})
endif()
