// Collectives with no peers. A gather fills every rank's place with this rank's part, a reduction
// gives this rank's own values, and a broadcast changes nothing.
#include "card.h"

#define LATENCY_SECONDS 10e-6

// nccl.h needs headers that torch's wheels lack, so its few types stand here.
typedef int ncclResult_t, ncclDataType_t, ncclRedOp_t;
typedef struct { char bytes[128]; } ncclUniqueId;
typedef struct ncclComm { int ranks; } *ncclComm_t;
enum { ncclSuccess };
enum { ncclInt32 = 2, ncclUint32, ncclInt64, ncclUint64, ncclFloat16, ncclFloat32, ncclFloat64,
       ncclBfloat16 };

static size_t bytes_of(size_t count, ncclDataType_t type) {
  switch (type) {
    case ncclInt64: case ncclUint64: case ncclFloat64: return 8 * count;
    case ncclInt32: case ncclUint32: case ncclFloat32: return 4 * count;
    case ncclFloat16: case ncclBfloat16: return 2 * count;
    default: return count;
  }
}

static ncclResult_t send_bytes(size_t bytes, cudaStream_t stream) {
  occupy(stream, LATENCY_SECONDS + bytes / card.link_rate);
  return ncclSuccess;
}

ncclResult_t ncclCommInitRank(ncclComm_t *comm, int ranks, ncclUniqueId id, int rank) {
  open_context(current_device());
  *comm = malloc(sizeof **comm);
  **comm = (struct ncclComm){ranks};
  return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t *comm, int ranks, ncclUniqueId id, int rank,
                                    void *config) {
  return ncclCommInitRank(comm, ranks, id, rank);
}

ncclResult_t ncclAllGather(const void *part, void *whole, size_t count, ncclDataType_t type,
                           ncclComm_t comm, cudaStream_t stream) {
  size_t bytes = bytes_of(count, type), total = bytes * comm->ranks;
  for (size_t at = 0; at < total && total <= LARGEST_COPY; at += bytes)
    memmove((char *)whole + at, part, bytes);
  card.gathered_bytes += total;
  return send_bytes(total, stream);
}

ncclResult_t ncclReduceScatter(const void *whole, void *part, size_t count, ncclDataType_t type,
                               ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  size_t bytes = bytes_of(count, type);
  card.reduced_bytes += bytes * comm->ranks;
  return send_bytes(bytes * comm->ranks, stream);
}

ncclResult_t ncclAllReduce(const void *source, void *target, size_t count, ncclDataType_t type,
                           ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  copy_if_small(target, source, bytes_of(count, type));
  return send_bytes(2 * bytes_of(count, type), stream);
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t *error) {
  *error = ncclSuccess;
  return ncclSuccess;
}

const char *ncclGetErrorString(ncclResult_t error) { return cudaGetErrorString(0); }
const char *ncclGetLastError(ncclComm_t comm) { return cudaGetErrorString(0); }
