//! A real GPU, through candle's CUDA device and the `cudarc` under it.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::Arc;

use candle_core::CudaDevice;
use candle_core::cuda::WrapErr;
use candle_core::cuda::cudarc::driver::sys::{CUdevice_attribute, CUgraphInstantiate_flags, CUstreamCaptureMode};
use candle_core::cuda::cudarc::driver::{
    CudaFunction, CudaGraph, CudaStream, DriverError, LaunchConfig, PushKernelArg, result,
};
use parking_lot::Mutex;

use super::{Driver, Graph};
use crate::backend::candle::{Accelerator, explain};
use crate::backend::cuda::launch::{Address, Launch, THREADS};
use crate::error::{Result, fail, fault};

const PTX: &str = include_str!(concat!(env!("OUT_DIR"), "/kernels.ptx"));
const OLDEST_CAPABILITY: (i32, i32) = (7, 5);

/// Freeing waits for the whole device, which CUDA forbids while any thread of the process captures a graph.
static CAPTURING: Mutex<()> = Mutex::new(());

pub struct Nvidia {
    device: CudaDevice,
    /// CUDA's per-thread default stream. That is safe because a step stays on one thread and finishes there.
    stream: Arc<CudaStream>,
    multiprocessors: usize,
    kernels: Mutex<HashMap<&'static str, CudaFunction>>,
}

fn checked<T>(outcome: Result<T, DriverError>) -> Result<T> {
    outcome.w().map_err(explain)
}

impl Nvidia {
    pub fn open(accelerator: &Accelerator) -> Result<Self> {
        let device = accelerator.run(|device| device.as_cuda_device().cloned())?;
        let stream = device.cuda_stream();
        let (major, minor) = checked(stream.context().compute_capability())?;
        if (major, minor) < OLDEST_CAPABILITY {
            fail!(
                Device,
                "our kernels need compute capability 7.5, and this GPU has {major}.{minor}; use `device` candle-cuda"
            );
        }
        let count = stream.context().attribute(CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT);
        let nvidia = Self { device, stream, multiprocessors: checked(count)? as usize, kernels: Mutex::default() };
        // The driver compiles all the kernels when the first is asked for, so one is loaded now, before any step.
        nvidia.load("rowwise").map(|_| nvidia)
    }

    fn load(&self, kernel: &str) -> Result<CudaFunction> {
        self.bind()?;
        Ok(self.device.get_or_load_custom_func(kernel, "nextok", PTX).map_err(explain)?.into_cuda_function())
    }

    /// The driver's raw calls act on the calling thread's context.
    fn bind(&self) -> Result<()> {
        checked(self.stream.context().bind_to_thread())
    }
}

impl Driver for Nvidia {
    fn multiprocessors(&self) -> usize {
        self.multiprocessors
    }

    fn allocate(&self, bytes: usize) -> Result<Address> {
        self.bind()?;
        // SAFETY: the memory is not initialised, as this method's contract says.
        checked(unsafe { result::malloc_sync(bytes) })
    }

    unsafe fn free(&self, address: Address) {
        let _no_capture = CAPTURING.lock();
        // This fails only if the device has failed, which the step that met it has reported.
        // SAFETY: the caller's contract.
        self.bind().and_then(|()| checked(unsafe { result::free_sync(address) })).ok();
    }

    unsafe fn upload(&self, bytes: &[u8], to: Address) -> Result<()> {
        self.bind()?;
        // SAFETY: the caller's contract.
        checked(unsafe { result::memcpy_htod_async(to, bytes, self.stream.cu_stream()) })
    }

    unsafe fn download(&self, from: Address, bytes: &mut [u8]) -> Result<()> {
        self.bind()?;
        // SAFETY: the caller's contract, and `bytes` is borrowed until the copy has finished.
        checked(unsafe { result::memcpy_dtoh_async(bytes, from, self.stream.cu_stream()) })?;
        self.synchronize()
    }

    unsafe fn launch(&self, launch: &Launch) -> Result<()> {
        let mut kernels = self.kernels.lock();
        let kernel = match kernels.entry(launch.kernel) {
            Entry::Occupied(loaded) => loaded.into_mut(),
            Entry::Vacant(place) => place.insert(self.load(launch.kernel)?),
        };
        let [x, y] = launch.grid;
        let shape = LaunchConfig { grid_dim: (x, y, 1), block_dim: (THREADS as u32, 1, 1), shared_mem_bytes: 0 };
        // SAFETY: the caller's contract. The driver copies as many bytes as the kernel's one argument has.
        checked(unsafe { self.stream.launch_builder(kernel).arg(&launch.arguments).launch(shape) }).map(drop)
    }

    fn capture(self: Arc<Self>, launches: &[Launch]) -> Result<Box<dyn Graph>> {
        let _no_freeing = CAPTURING.lock();
        checked(self.stream.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL))?;
        // SAFETY: a stream that is being captured runs nothing.
        let captured = launches.iter().try_for_each(|launch| unsafe { self.launch(launch) });
        // cudarc needs some flag, and this one does nothing to a graph that allocates nothing.
        let graph = self.stream.end_capture(CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH);
        let graph = captured.and(checked(graph))?.ok_or_else(|| fault!(Device, "the device made no graph"))?;
        Ok(Box::new(NvidiaGraph(graph)))
    }

    fn synchronize(&self) -> Result<()> {
        checked(self.stream.synchronize())
    }
}

struct NvidiaGraph(CudaGraph);

// SAFETY: CUDA lets any thread use a graph, one at a time, and `replay` takes `&mut self`.
unsafe impl Send for NvidiaGraph {}

impl Graph for NvidiaGraph {
    unsafe fn replay(&mut self) -> Result<()> {
        checked(self.0.launch())
    }
}
