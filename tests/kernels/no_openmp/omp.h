#error "omp.h: file not found"
