//! The part of MPI 5's standard ABI that flowrig calls.

use std::ffi::{c_char, c_int, c_void};
use std::path::Path;

use libloading::Library;

/// Any of the opaque pointers.
pub type Handle = usize;
pub type Count = i64;

pub const COMM_WORLD: Handle = 0x101;
pub const ERRORS_RETURN: Handle = 0x143;
pub const BYTE: Handle = 0x247;
pub const ANY_SOURCE: c_int = -1;
pub const THREAD_SERIALIZED: c_int = 2048;
pub const MAX_ERROR_STRING: usize = 512;

#[derive(Default)]
#[repr(C)]
pub struct Status {
    pub source: c_int,
    rest: [c_int; 7],
}

macro_rules! calls {
    ($($field:ident = $symbol:literal ($($argument:ty),*);)*) => {
        pub struct Calls {
            $(pub $field: unsafe extern "C" fn($($argument),*) -> c_int,)*
        }

        impl Calls {
            /// Loads the library at `path` and looks up its functions. It is never unloaded.
            pub fn load(path: &Path) -> Result<Self, libloading::Error> {
                // SAFETY: only the standard ABI has `MPI_Abi_get_version`, and that fixes these signatures.
                unsafe {
                    let library: &Library = Box::leak(Library::new(path)?.into());
                    library.get::<*const c_void>(b"MPI_Abi_get_version")?;
                    Ok(Self { $($field: *library.get($symbol.as_bytes())?,)* })
                }
            }
        }
    };
}

calls! {
    init_thread = "MPI_Init_thread" (*mut c_void, *mut c_void, c_int, &mut c_int);
    finalize = "MPI_Finalize" ();
    abort = "MPI_Abort" (Handle, c_int);
    set_errhandler = "MPI_Comm_set_errhandler" (Handle, Handle);
    error_string = "MPI_Error_string" (c_int, *mut c_char, &mut c_int);
    rank = "MPI_Comm_rank" (Handle, &mut c_int);
    size = "MPI_Comm_size" (Handle, &mut c_int);
    send = "MPI_Isend_c" (*const u8, Count, Handle, c_int, c_int, Handle, &mut Handle);
    receive = "MPI_Irecv_c" (*mut u8, Count, Handle, c_int, c_int, Handle, &mut Handle);
    test = "MPI_Test" (&mut Handle, &mut c_int, &mut Status);
    probe = "MPI_Iprobe" (c_int, c_int, Handle, &mut c_int, &mut Status);
    get_count = "MPI_Get_count_c" (&Status, Handle, &mut Count);
    create_segments = "MPI_Type_create_hindexed_c" (Count, *const Count, *const Count, Handle, &mut Handle);
    commit_type = "MPI_Type_commit" (&mut Handle);
    free_type = "MPI_Type_free" (&mut Handle);
    all_to_all = "MPI_Alltoallv"
        (*const u8, *const c_int, *const c_int, Handle, *mut u8, *const c_int, *const c_int, Handle, Handle);
}
