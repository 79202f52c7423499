from workers.runtime.processes import stack_programs

stack_parts = stack_programs
