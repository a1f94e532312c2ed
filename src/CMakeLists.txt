find_package(Threads REQUIRED)
file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.c)
find_package(ZLIB REQUIRED)
set(dependencies Threads::Threads ZLIB::ZLIB ${CMAKE_DL_LIBS})

# Sets NAME_headers and NAME_library if the library is there and `source` compiles against it.
# Looked for on every run, so that one that is installed or upgraded later is picked up.
function(find_optional_library name header source)
  find_path(headers ${header} NO_CACHE)
  find_library(library ${name} NO_CACHE)
  if(NOT headers OR NOT library)
    return()
  endif()
  set(CMAKE_TRY_COMPILE_TARGET_TYPE STATIC_LIBRARY)
  try_compile(${name}_compiles ${CMAKE_CURRENT_BINARY_DIR}/try_${name}
    ${CMAKE_CURRENT_SOURCE_DIR}/${source}
    CMAKE_FLAGS "-DINCLUDE_DIRECTORIES=${CMAKE_CURRENT_SOURCE_DIR};${PROJECT_SOURCE_DIR}/include;${headers};${ZLIB_INCLUDE_DIRS}"
    COMPILE_DEFINITIONS -D_GNU_SOURCE -Werror=implicit-function-declaration ${ARGN}
    OUTPUT_VARIABLE output)
  if(${name}_compiles)
    set(${name}_headers ${headers} PARENT_SCOPE)
    set(${name}_library ${library} PARENT_SCOPE)
  else()
    string(REGEX MATCH "error: [^\n]*" reason "${output}")
    message(WARNING "Passing over ${headers}/${header}, which is probably too old: ${reason}")
  endif()
endfunction()

if(FERRY_URING)
  find_optional_library(uring liburing.h backend/uring.c)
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
  find_optional_library(isal isa-l/crc.h base/crc32.c -DFERRY_HAS_ISAL)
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
