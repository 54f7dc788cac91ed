//! Errors: the driver's code for each, and a message that says what happened.

macro_rules! statuses {
    ($($variant:ident = $code:literal $name:literal,)*) => {
        /// The values of `CUresult` that the emulator returns.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[repr(u32)]
        pub enum Status { $($variant = $code,)* }

        /// The name that `cuda.h` gives `code`.
        pub fn status_name(code: u32) -> Option<&'static std::ffi::CStr> {
            match code {
                $($code => Some($name),)*
                _ => None,
            }
        }
    };
}

statuses! {
    Success = 0 c"CUDA_SUCCESS",
    InvalidValue = 1 c"CUDA_ERROR_INVALID_VALUE",
    OutOfMemory = 2 c"CUDA_ERROR_OUT_OF_MEMORY",
    InvalidDevice = 101 c"CUDA_ERROR_INVALID_DEVICE",
    InvalidImage = 200 c"CUDA_ERROR_INVALID_IMAGE",
    InvalidContext = 201 c"CUDA_ERROR_INVALID_CONTEXT",
    NoBinaryForGpu = 209 c"CUDA_ERROR_NO_BINARY_FOR_GPU",
    InvalidPtx = 218 c"CUDA_ERROR_INVALID_PTX",
    UnsupportedPtxVersion = 222 c"CUDA_ERROR_UNSUPPORTED_PTX_VERSION",
    InvalidHandle = 400 c"CUDA_ERROR_INVALID_HANDLE",
    IllegalState = 401 c"CUDA_ERROR_ILLEGAL_STATE",
    NotFound = 500 c"CUDA_ERROR_NOT_FOUND",
    IllegalAddress = 700 c"CUDA_ERROR_ILLEGAL_ADDRESS",
    LaunchOutOfResources = 701 c"CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES",
    Assert = 710 c"CUDA_ERROR_ASSERT",
    MisalignedAddress = 716 c"CUDA_ERROR_MISALIGNED_ADDRESS",
    LaunchFailed = 719 c"CUDA_ERROR_LAUNCH_FAILED",
    NotSupported = 801 c"CUDA_ERROR_NOT_SUPPORTED",
    CaptureUnsupported = 900 c"CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED",
    CaptureInvalidated = 901 c"CUDA_ERROR_STREAM_CAPTURE_INVALIDATED",
    CaptureIsolation = 905 c"CUDA_ERROR_STREAM_CAPTURE_ISOLATION",
    CapturedEvent = 907 c"CUDA_ERROR_CAPTURED_EVENT",
    CaptureWrongThread = 908 c"CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD",
    Unknown = 999 c"CUDA_ERROR_UNKNOWN",
}

#[derive(Clone, Debug)]
pub struct Fault {
    pub status: Status,
    pub message: String,
}

pub type Result<T = (), E = Fault> = std::result::Result<T, E>;

impl Fault {
    /// Puts where it happened in front of the message.
    pub fn within(self, place: impl std::fmt::Display) -> Self {
        Self { message: format!("{place}: {}", self.message), ..self }
    }
}

macro_rules! fault {
    ($status:ident, $($message:tt)*) => {
        $crate::fault::Fault { status: $crate::fault::Status::$status, message: format!($($message)*) }
    };
}

macro_rules! bail {
    ($($fault:tt)*) => { return Err($crate::fault::fault!($($fault)*)) };
}

macro_rules! ensure {
    ($holds:expr, $($fault:tt)*) => {
        if !$holds {
            $crate::fault::bail!($($fault)*);
        }
    };
}

pub(crate) use {bail, ensure, fault};
