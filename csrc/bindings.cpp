// hiradix._cuda. It takes addresses and stream handles as integers, so one build serves every
// version of torch. Its callers in hiradix have checked them.
#include <nanobind/nanobind.h>
#include <nanobind/stl/function.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "check.h"
#include "kernels.h"
#include "mover.h"

namespace nb = nanobind;
using namespace nb::literals;
using namespace hiradix;

namespace {

using Address = uintptr_t;
using Part = std::tuple<Address, int, int64_t, int64_t, uint32_t, uint32_t, int64_t,
                        decltype(Transfer::extents)>;
using Shape = std::vector<int64_t>;
// Its start in each block, its item size, its shape in each block, and each word of its padding.
using Field = std::tuple<int64_t, int64_t, int64_t, Shape, Shape, int32_t>;
using NoGil = nb::call_guard<nb::gil_scoped_release>;

template <typename T>
T* at(Address address) {
  return reinterpret_cast<T*>(address);
}

cudaStream_t stream_at(Address handle) { return reinterpret_cast<cudaStream_t>(handle); }

void probe(int device) {
  OnDevice on(device);
  load_move_kernels();
  load_upload_kernels();
  load_write_kernel();
  load_checksum_kernel();
  load_pad_kernel();
  int same_address = 0;
  check(cudaDeviceGetAttribute(&same_address, cudaDevAttrCanUseHostPointerForRegisteredMem, device),
        "cudaDeviceGetAttribute");
  if (!same_address) throw std::runtime_error("its kernels cannot use host addresses");
}

void bind_copies(nb::module_& m) {
  m.def(
      "copy_pieces",
      [](int device, Address stream, Address to, Address from, Address sizes, size_t count) {
        OnDevice on(device);
        copy_pieces(at<void*>(to), at<void*>(from), at<size_t>(sizes), count, stream_at(stream));
      },
      NoGil());

  nb::class_<Job>(m, "Job")
      .def(
          "wait",
          [](const Job& job, int plane, Address stream) { job.wait(plane, stream_at(stream)); },
          NoGil())
      .def("done", &Job::done)
      .def("synchronize", &Job::synchronize, NoGil())
      .def("seconds", &Job::seconds);

  nb::class_<Mover>(m, "Mover")
      .def(
          "__init__",
          [](Mover* self, int device, bool restore, Address dma, Address kernels, Address ring,
             Address host, int64_t staging_buffers, int64_t staging_bytes, int64_t chunks,
             int64_t plane_bytes, int64_t dma_bytes) {
            new (self) Mover({device, restore, stream_at(dma), stream_at(kernels), at<char>(ring),
                              at<char>(host), staging_buffers, staging_bytes, chunks, plane_bytes,
                              dma_bytes});
          },
          "device"_a, "restore"_a, "dma"_a, "kernels"_a, "ring"_a, "host"_a, "staging_buffers"_a,
          "staging_bytes"_a, "chunks"_a, "plane_bytes"_a, "dma_bytes"_a)
      .def(
          "submit",
          [](Mover& mover, std::vector<Part> parts, Address sizes, int64_t pages,
             const std::vector<int>& waves, const std::vector<Address>& handles, const Job* after,
             const Resolve& resolve) {
            std::vector<Transfer> transfers;
            for (auto& [buffers, count, raw_bytes, longest_bytes, kinds, planes, page_count,
                        extents] : parts) {
              transfers.push_back({{at<BufferRef>(buffers), count, nullptr},
                                   page_count,
                                   {raw_bytes, longest_bytes, kinds, planes},
                                   {at<int32_t>(sizes), pages},
                                   std::move(extents)});
              for (const auto& extent : transfers.back().extents)
                if (sizes) sizes += sizeof(int32_t) * std::get<1>(extent);
            }
            std::vector<cudaStream_t> streams;
            for (Address handle : handles) streams.push_back(stream_at(handle));
            nb::gil_scoped_release released;  // `resolve` takes it back for its own call.
            return mover.submit(std::move(transfers), waves, streams, after, resolve);
          },
          "transfers"_a, "sizes"_a, "pages"_a, "waves"_a, "streams"_a, "after"_a.none(),
          "resolve"_a)
      .def("finish_queueing", &Mover::finish_queueing, NoGil())
      .def("drain", &Mover::drain, NoGil());
}

void bind_kernels(nb::module_& m) {
  m.def(
      "upload",
      [](int device, Address stream, Address to, Address from, size_t size) {
        OnDevice on(device);
        upload(at<void>(to), at<void>(from), size, stream_at(stream));
      },
      NoGil());
  m.def(
      "pad_fields",
      [](int device, Address stream, Address to, Address from, std::vector<Field> fields) {
        std::vector<PaddedField> padded;
        for (auto& [start, real_start, item, shape, real, padding] : fields) {
          for (Shape* sizes : {&shape, &real}) sizes->insert(sizes->begin(), 3 - sizes->size(), 1);
          padded.push_back({at<int32_t>(to + start), at<int32_t>(from + real_start), shape[0],
                            shape[1], shape[2] * item / 4, real[1], real[2] * item / 4, padding});
        }
        OnDevice on(device);
        pad_fields(padded, stream_at(stream));
      },
      NoGil());
  m.def(
      "write_rows",
      [](int device, Address stream, Address pool, int64_t pool_pages, int64_t page_stride,
         int64_t row_bytes, int64_t page_size, int64_t period, int64_t phase, Address source,
         int64_t source_stride, int64_t tokens, Address slots, Address real_tokens) {
        OnDevice on(device);
        write_rows(
            {at<char>(pool), pool_pages, page_stride, row_bytes, page_size, period, phase,
             at<char>(source), source_stride, tokens, at<int64_t>(slots), at<int32_t>(real_tokens)},
            stream_at(stream));
      },
      NoGil());
  m.def(
      "checksum_pages",
      [](int device, Address stream, Address buffers, int buffer_count, Address numbers,
         int64_t count, Address sums) {
        OnDevice on(device);
        checksum_pages({at<BufferRef>(buffers), buffer_count, at<int32_t>(numbers)}, count,
                       at<uint64_t>(sums), stream_at(stream));
      },
      NoGil());
}

}  // namespace

NB_MODULE(_cuda, m) {
  // A cache that lives until the interpreter exits is no leak.
  nb::set_leak_warnings(false);
  m.attr("extent_bytes") = kExtentBytes;
  m.def("probe", &probe, NoGil());
  bind_copies(m);
  bind_kernels(m);
}
