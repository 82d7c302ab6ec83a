// A foreign call that takes its time to make the file PATH.
#include <fcntl.h>
#include <unistd.h>

#include "xla/ffi/api/c_api.h"

extern "C" XLA_FFI_Error* TouchFile(XLA_FFI_CallFrame* frame) {
  if (frame->extension_start && frame->extension_start->type == XLA_FFI_Extension_Metadata) {
    XLA_FFI_Metadata* metadata = reinterpret_cast<XLA_FFI_Metadata_Extension*>(frame->extension_start)->metadata;
    metadata->api_version = {XLA_FFI_Api_Version_STRUCT_SIZE, nullptr, XLA_FFI_API_MAJOR, XLA_FFI_API_MINOR};
    return nullptr;
  }
  usleep(200000);
  close(creat(PATH, 0600));
  return nullptr;
}
