// A handler that claims to have been built with version MAJOR.MINOR of XLA's FFI headers.
#include "xla/ffi/api/c_api.h"

extern "C" XLA_FFI_Error* handler(XLA_FFI_CallFrame* frame) {
  XLA_FFI_Metadata& metadata = *reinterpret_cast<XLA_FFI_Metadata_Extension*>(frame->extension_start)->metadata;
  metadata.api_version = {XLA_FFI_Api_Version_STRUCT_SIZE, nullptr, MAJOR, MINOR};
  metadata.traits = 0;
  return nullptr;
}
