//! Loads each module, and looks up each function, once for a GPU and a variant.

use std::sync::{Arc, LazyLock};

use candle_core::Result;
use candle_core::cuda_backend::WrapErr;
use cudarc::driver::sys::CUfunction_attribute::*;
use cudarc::driver::{CudaContext, CudaFunction, CudaModule};
use cudarc::nvrtc::Ptx;
use once_cell::sync::OnceCell;

use super::cache::Cache;
use super::code::{self, Code};
use super::gpu::Gpu;
use crate::cuda::Variant;
use crate::cuda::variants::Unit;
use crate::error::refuse;

/// One variant's modules on one GPU. They stay loaded for the life of the process, since a launch
/// in flight or a captured graph may still need them.
pub(super) struct Modules {
    pub gpu: &'static Gpu,
    pub code: Code,
    variant: Variant,
    context: Arc<CudaContext>,
    modules: Cache<&'static str, Arc<CudaModule>>,
    /// By unit and name.
    functions: Cache<(&'static str, &'static str), Function>,
}

impl Modules {
    /// With no `variant`, those of the newest that can run on the GPU.
    pub fn of(context: &Arc<CudaContext>, variant: Option<Variant>) -> Result<&'static Self> {
        // By ordinal: candle gives every `Device` a new id, but all on one GPU share its primary
        // context.
        static ALL: LazyLock<Cache<(usize, Variant), Modules>> = LazyLock::new(Cache::default);
        let gpu = Gpu::of(context)?;
        let variant = variant.map_or_else(|| code::newest_variant(gpu), Ok)?;
        ALL.get_or_try_init((context.ordinal(), variant), || {
            let (code, context) = (code::code(variant, gpu)?, context.clone());
            let (modules, functions) = Default::default();
            Ok(Self { gpu, code, variant, context, modules, functions })
        })
    }

    /// No lock is held once this returns.
    pub fn function(&self, unit: &'static str, name: &'static str) -> Result<&'static Function> {
        self.functions.get_or_try_init((unit, name), || self.look_up(unit, name))
    }

    fn look_up(&self, unit: &'static str, name: &'static str) -> Result<Function> {
        let Self { variant, code, .. } = self;
        let compiled = variant.for_arch(code.arch).and_then(|variant| variant.unit(unit));
        let found = compiled.and_then(|unit| Some((unit, unit.parameter_sizes(name)?)));
        let Some((compiled, parameter_sizes)) = found else {
            refuse!("internal error: no kernel {name} in {unit}.cu ({variant}, {code})");
        };
        let module = self.modules.get_or_try_init(unit, || self.load(compiled))?;
        self.context.bind_to_thread().w()?;
        let handle = match module.load_function(name) {
            Ok(handle) => handle,
            Err(error) => refuse!("cannot load {name} of {unit}.cu ({variant}, {code}): {error}"),
        };
        let size = |attribute| handle.get_attribute(attribute).map(|bytes| bytes as usize).w();
        let static_bytes = size(CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES)?;
        Ok(Function {
            parameter_sizes,
            default_shared_limit: size(CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES)?,
            shared_limit: self.gpu.shared_bytes_per_block.saturating_sub(static_bytes),
            limit_raised: OnceCell::new(),
            occupancy: Cache::default(),
            context: self.context.clone(),
            handle,
        })
    }

    fn load(&self, unit: &Unit) -> Result<Arc<CudaModule>> {
        let Self { variant, code, .. } = self;
        // Copying the cubin also gives the ELF file the alignment that embedded bytes lack.
        let image =
            if code.jit { Ptx::from_src(unit.ptx) } else { Ptx::from_binary(unit.cubin.to_vec()) };
        match self.context.load_module(image) {
            Ok(module) => Ok(module),
            Err(error) => refuse!("cannot load {}.cu ({variant}, {code}): {error}", unit.name),
        }
    }
}

/// A loaded kernel.
pub(super) struct Function {
    pub handle: CudaFunction,
    pub parameter_sizes: &'static [usize],
    /// The most dynamic shared memory that a block can have.
    pub shared_limit: usize,
    /// The most that it can have without asking the driver first: 48 KB, less the static.
    default_shared_limit: usize,
    limit_raised: OnceCell<()>,
    /// Blocks per SM, by threads and dynamic shared memory.
    occupancy: Cache<(usize, usize), usize>,
    context: Arc<CudaContext>,
}

impl Function {
    /// Lets a block have `shared_bytes`, which must be within [`Self::shared_limit`].
    pub fn allow_shared(&self, shared_bytes: usize) -> Result<()> {
        if shared_bytes > self.default_shared_limit {
            let raise = || {
                self.context.bind_to_thread()?;
                let attribute = CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
                self.handle.set_attribute(attribute, self.shared_limit as i32)
            };
            self.limit_raised.get_or_try_init(raise).w()?;
        }
        Ok(())
    }

    pub fn blocks_per_sm(&self, threads: usize, shared_bytes: usize) -> Result<usize> {
        if shared_bytes > self.shared_limit {
            return Ok(0);
        }
        let query = || {
            self.allow_shared(shared_bytes)?;
            self.context.bind_to_thread().w()?;
            let blocks = self.handle.occupancy_max_active_blocks_per_multiprocessor(
                threads as u32,
                shared_bytes,
                None,
            );
            blocks.map(|blocks| blocks as usize).w()
        };
        self.occupancy.get_or_try_init((threads, shared_bytes), query).copied()
    }
}
