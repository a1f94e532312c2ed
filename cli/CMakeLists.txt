find_package(Threads REQUIRED)

add_executable(tensorferry_cli
  bench.c bench_report.c complain.c crew.c engine_flags.c flags.c free_memory.c json.c lane.c
  main.c measure.c near_miss.c pattern.c progress.c room.c scratch.c text.c workload.c)
set_target_properties(tensorferry_cli PROPERTIES
  OUTPUT_NAME tensorferry
  RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
target_link_libraries(tensorferry_cli PRIVATE tensorferry_static Threads::Threads)

if(SKBUILD)
  install(TARGETS tensorferry_cli DESTINATION ${SKBUILD_SCRIPTS_DIR})
else()
  install(TARGETS tensorferry_cli DESTINATION ${CMAKE_INSTALL_BINDIR})
endif()
