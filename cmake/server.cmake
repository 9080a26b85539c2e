# The HTTP server. Other machines may lack libmicrohttpd, so its archive is linked where there is one. That does
# not bring the TLS library which distributions build it with. We use no TLS, and link that one as a shared library.
find_dependency(MICROHTTPD microhttpd)
if(MICROHTTPD MATCHES "\\.a$")
  find_library(GNUTLS NAMES libgnutls.so.30 gnutls)
  if(GNUTLS)
    list(APPEND MICROHTTPD ${GNUTLS})
  endif()
endif()

file(GLOB_RECURSE server_sources CONFIGURE_DEPENDS src/server/*.c)
add_library(sluice_server STATIC ${server_sources})
target_link_libraries(sluice_server PUBLIC sluice_core ${MICROHTTPD})
include(cmake/page.cmake)
