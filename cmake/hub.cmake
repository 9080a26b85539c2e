# Downloads. libcurl and libcrypto are loaded when they are first needed, so only their headers are used here.
find_path(CURL_HEADERS curl/curl.h REQUIRED)
find_path(CRYPTO_HEADERS openssl/evp.h REQUIRED)

file(GLOB hub_sources CONFIGURE_DEPENDS src/hub/*.c)
add_library(sluice_hub STATIC ${hub_sources})
target_include_directories(sluice_hub SYSTEM PRIVATE ${CURL_HEADERS} ${CRYPTO_HEADERS})
target_link_libraries(sluice_hub PUBLIC sluice_core ${CMAKE_DL_LIBS})
target_link_libraries(sluice_cli PUBLIC sluice_hub)
