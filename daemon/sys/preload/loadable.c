// Decides whether a program can load the library without any sign of it. tracyd links this too.
// It runs between a fork and an exec, so it allocates nothing.
#include "library.h"

#include "arch.h"
#include <elf.h>
#include <fcntl.h>
#include <limits.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/xattr.h>
#include <unistd.h>

// A script's interpreter may be a script.
#define MAX_INTERPRETERS 4
#define MAX_SEGMENTS 32

// Other loaders come with a C library of their own, which may be too old.
static bool is_system_loader(int file, const Elf64_Phdr *segment)
{
	char path[32] = { 0 };
	return pread(file, path, sizeof(path) - 1, segment->p_offset) > 0 &&
	       (!strcmp(path, GLIBC_LOADER) || !strcmp(path, MUSL_LOADER));
}

// Reads the dynamic section's next entry that has this tag.
static bool next_entry(int file, off_t *position, Elf64_Sxword tag, Elf64_Dyn *entry)
{
	while (pread(file, entry, sizeof(*entry), *position) == sizeof(*entry) && entry->d_tag) {
		*position += sizeof(*entry);
		if (entry->d_tag == tag)
			return true;
	}
	return false;
}

// The library needs the program's C library. A sanitizer ends a program in which it is not first.
static bool has_fitting_libraries(int file, const Elf64_Phdr *segments, int count, off_t dynamic)
{
	Elf64_Dyn entry;
	off_t strings = -1;
	if (!next_entry(file, &(off_t){ dynamic }, DT_STRTAB, &entry))
		return false;
	for (const Elf64_Phdr *it = segments; it < segments + count; it++)
		if (it->p_type == PT_LOAD && entry.d_un.d_ptr - it->p_vaddr < it->p_filesz)
			strings = it->p_offset + entry.d_un.d_ptr - it->p_vaddr;
	bool has_libc = false;
	while (strings >= 0 && next_entry(file, &dynamic, DT_NEEDED, &entry)) {
		char name[64] = { 0 };
		if (pread(file, name, sizeof(name) - 1, strings + entry.d_un.d_val) < 0 || strstr(name, "san.so") ||
		    strstr(name, "libclang_rt."))
			return false;
		has_libc |= !strncmp(name, "libc.", strlen("libc."));
	}
	return has_libc;
}

static bool is_loading_elf(int file, const Elf64_Ehdr *header)
{
	Elf64_Phdr segments[MAX_SEGMENTS];
	int count = header->e_phnum;
	ssize_t size = count * sizeof(*segments);
	if (memcmp(header->e_ident, ELFMAG, SELFMAG) || header->e_ident[EI_CLASS] != ELFCLASS64 ||
	    header->e_machine != OWN_MACHINE || count > MAX_SEGMENTS || pread(file, segments, size, header->e_phoff) != size)
		return false;
	bool has_loader = false, fits = false;
	for (const Elf64_Phdr *it = segments; it < segments + count; it++) {
		has_loader |= it->p_type == PT_INTERP && is_system_loader(file, it);
		fits |= it->p_type == PT_DYNAMIC && has_fitting_libraries(file, segments, count, it->p_offset);
	}
	return has_loader && fits;
}

static bool is_program(const char *path, struct stat *status)
{
	return !stat(path, status) && S_ISREG(status->st_mode) && !access(path, X_OK);
}

static bool can_load(const char *path, int interpreters_left)
{
	struct stat status;
	// The loader of a program that gains privilege ignores the library, and leaves its descriptor open.
	if (!is_program(path, &status) || status.st_mode & (S_ISUID | S_ISGID) ||
	    getxattr(path, "security.capability", NULL, 0) >= 0)
		return false;
	int file = open(path, O_RDONLY | O_CLOEXEC);
	if (file < 0)
		return false;
	union {
		Elf64_Ehdr elf;
		char text[256];
	} start = { .text = { 0 } };
	bool loads = read(file, start.text, sizeof(start.text) - 1) > 0 && is_loading_elf(file, &start.elf);
	close(file);
	if (strncmp(start.text, "#!", 2) || !interpreters_left)
		return loads;
	char *interpreter = start.text + 2 + strspn(start.text + 2, " \t");
	interpreter[strcspn(interpreter, " \t\n")] = 0;
	return can_load(interpreter, interpreters_left - 1);
}

static bool can_command_load(const char *command, const char *directory)
{
	char path[PATH_MAX];
	struct stat status;
	for (size_t length;; directory += length + 1) {
		length = strcspn(directory, ":");
		if (length + strlen(command) + 2 > sizeof(path))
			return false;
		strcpy(stpcpy(mempcpy(path, directory, length), length ? "/" : ""), command);
		if (is_program(path, &status))
			return can_load(path, MAX_INTERPRETERS);
		if (!directory[length])
			return false;
	}
}

int tracyd_open_preload(const char *file, const char *search_path, const char *name, const void *image, size_t size)
{
	bool is_command = search_path && !strchr(file, '/');
	// A write past the limit on the size of files would raise SIGXFSZ.
	struct rlimit file_size;
	if (getrlimit(RLIMIT_FSIZE, &file_size) || file_size.rlim_cur < size)
		return -1;
	if (getuid() != geteuid() || getgid() != getegid() || access(PATH_PREFIX, X_OK) ||
	    !(is_command ? can_command_load(file, search_path) : can_load(file, MAX_INTERPRETERS)))
		return -1;
	int copy = memfd_create(name, MFD_CLOEXEC), inherited = -1;
	if (copy < 0)
		return -1;
	// A security module may forbid code in such a file, and the loader would complain of that.
	void *code = mmap(NULL, size, PROT_READ | PROT_EXEC, MAP_PRIVATE, copy, 0);
	if (code != MAP_FAILED && !munmap(code, size) && write(copy, image, size) == (ssize_t)size)
		inherited = fcntl(copy, F_DUPFD, MIN_DESCRIPTOR);
	close(copy);
	return inherited;
}
