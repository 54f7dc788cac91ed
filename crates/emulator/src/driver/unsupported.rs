//! The other driver calls that cudarc's safe layer can make. A program that links one still starts,
//! and fails by name if it calls it. One that links any other symbol is stopped by the loader.

use super::call::traced;
use crate::fault::{Status, bail};
use cuda_emulator_control::Kind;

macro_rules! unsupported {
    ($($function:ident)*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $function() -> Status {
            traced(stringify!($function), Kind::Other, |_| bail!(NotSupported, "the emulator does not know this call"))
        }
    )*};
}

unsupported! {
    cuCtxCreate_v3 cuCtxCreate_v4 cuCtxDestroy_v2 cuCtxGetCacheConfig cuCtxGetLimit
    cuCtxGetStreamPriorityRange cuCtxSetCacheConfig cuCtxSetFlags cuCtxSetLimit
    cuDestroyExternalMemory cuDeviceGetDefaultMemPool cuDeviceGetUuid
    cuDeviceGetUuid_v2 cuDeviceSetMemPool cuExternalMemoryGetMappedBuffer cuFuncSetCacheConfig
    cuImportExternalMemory cuLaunchCooperativeKernel cuLaunchHostFunc cuMemAdvise_v2
    cuMemAllocFromPoolAsync cuMemAllocManaged cuMemFreeHost cuMemHostAlloc cuMemPoolCreate
    cuMemPoolDestroy cuMemPoolTrimTo
    cuMemPrefetchAsync_v2 cuModuleGetGlobal_v2 cuModuleLoad cuOccupancyAvailableDynamicSMemPerBlock
    cuOccupancyMaxActiveBlocksPerMultiprocessor
    cuOccupancyMaxActiveClusters cuOccupancyMaxPotentialBlockSize
    cuOccupancyMaxPotentialBlockSizeWithFlags cuOccupancyMaxPotentialClusterSize
    cuStreamAttachMemAsync
}
