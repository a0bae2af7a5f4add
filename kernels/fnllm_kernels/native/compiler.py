"""From LLVM IR to object code, and from that to functions in this process."""

import functools

from llvmlite import binding

from fnllm_kernels.native.target import Target

_LIBRARIES: list[binding.ResourceTracker] = []  # Their code lives for as long as they do.


def compile_ir(text: str, target: Target) -> bytes:
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    architecture = binding.Target.from_triple(target.triple)
    machine = architecture.create_target_machine(
        target.cpu, target.features, reloc="pic", codemodel="small"
    )
    module = binding.parse_assembly(text, binding.create_context())
    module.triple, module.data_layout = target.triple, str(machine.target_data)
    module.verify()
    # Kernels choose their own vectors and unrolling.
    tuning = binding.create_pipeline_tuning_options(speed_level=1)
    tuning.loop_vectorization = tuning.slp_vectorization = tuning.loop_unrolling = False
    passes = binding.create_pass_builder(machine, tuning)
    passes.getModulePassManager().run(module, passes)
    return machine.emit_object(module)


def link(name: str, code: bytes, exports: list[str], **imports: int) -> list[int]:
    """The addresses of `exports`. The code may call the C library, and the `imports`."""
    library = binding.JITLibraryBuilder().add_object_img(code).add_current_process()
    for symbol, address in imports.items():
        library.import_symbol(symbol, address)
    for symbol in exports:
        library.export_symbol(symbol)
    _LIBRARIES.append(library.link(_jit(), name))
    return [_LIBRARIES[-1][x] for x in exports]


@functools.cache
def _jit() -> binding.LLJIT:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    return binding.create_lljit_compiler(use_jit_link=True)
