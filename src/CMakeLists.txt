find_package(Threads REQUIRED)
file(GLOB sources CONFIGURE_DEPENDS */*.c)
find_package(ZLIB REQUIRED)
set(dependencies Threads::Threads ZLIB::ZLIB ${CMAKE_DL_LIBS})

# Looked for on every run, so that a liburing installed later is picked up.
if(FERRY_URING)
  find_path(uring_headers liburing.h NO_CACHE)
  find_library(uring_library uring NO_CACHE)
endif()
add_library(tensorferry_objects OBJECT)
if(uring_headers AND uring_library)
  list(FILTER sources EXCLUDE REGEX "/uring_absent\\.c$")
  list(APPEND dependencies ${uring_library})
  target_include_directories(tensorferry_objects SYSTEM PRIVATE ${uring_headers})
else()
  list(FILTER sources EXCLUDE REGEX "/uring\\.c$")
  message(STATUS "Building without liburing: the fastest backend will be Linux AIO")
endif()
if(FERRY_ISAL)
  find_path(isal_headers isa-l/crc.h NO_CACHE)
  find_library(isal_library isal NO_CACHE)
endif()
if(isal_headers AND isal_library)
  list(APPEND dependencies ${isal_library})
  target_include_directories(tensorferry_objects SYSTEM PRIVATE ${isal_headers})
  target_compile_definitions(tensorferry_objects PRIVATE FERRY_HAS_ISAL)
endif()
target_link_libraries(tensorferry_objects PRIVATE ZLIB::ZLIB)
target_sources(tensorferry_objects PRIVATE ${sources})
target_include_directories(tensorferry_objects PRIVATE . ../include)

add_library(tensorferry_static STATIC $<TARGET_OBJECTS:tensorferry_objects>)
target_include_directories(tensorferry_static PUBLIC ../include)
target_link_libraries(tensorferry_static PUBLIC ${dependencies})

add_library(tensorferry SHARED $<TARGET_OBJECTS:tensorferry_objects>)
target_include_directories(tensorferry PUBLIC
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
target_link_libraries(tensorferry PRIVATE ${dependencies})
set(export_map ${CMAKE_CURRENT_SOURCE_DIR}/tensorferry.map)
# nodelete: the default engine's threads run this code until the process ends.
target_link_options(tensorferry PRIVATE LINKER:--version-script=${export_map} LINKER:-z,nodelete)
set_target_properties(tensorferry PROPERTIES
  VERSION ${PROJECT_VERSION} SOVERSION 0 LINK_DEPENDS ${export_map})

if(NOT SKBUILD)
  install(TARGETS tensorferry EXPORT tensorferry)
  install(FILES ../include/tensorferry.h TYPE INCLUDE)
  install(EXPORT tensorferry FILE tensorferry-config.cmake NAMESPACE tensorferry::
    DESTINATION ${CMAKE_INSTALL_LIBDIR}/cmake/tensorferry)
  include(CMakePackageConfigHelpers)
  write_basic_package_version_file(tensorferry-config-version.cmake COMPATIBILITY AnyNewerVersion)
  install(FILES ${CMAKE_CURRENT_BINARY_DIR}/tensorferry-config-version.cmake
    DESTINATION ${CMAKE_INSTALL_LIBDIR}/cmake/tensorferry)
  file(RELATIVE_PATH headers_from_libraries
    ${CMAKE_INSTALL_FULL_LIBDIR} ${CMAKE_INSTALL_FULL_INCLUDEDIR})
  configure_file(tensorferry.pc.in tensorferry.pc @ONLY)
  install(FILES ${CMAKE_CURRENT_BINARY_DIR}/tensorferry.pc
    DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
endif()
