/* Every link in the manual leads to a file, and to a heading that it has. */
#include <filesystem>
#include <fstream>
#include <regex>
#include <set>

#include "harness/cases.h"

namespace
{
namespace fs = std::filesystem;

/* The lines outside blocks of code. */
std::vector<std::string> prose_of(const fs::path &page)
{
	std::ifstream file(page);
	std::vector<std::string> lines;
	bool is_code = false;

	for (std::string line; std::getline(file, line);) {
		is_code ^= line.rfind("```", 0) == 0;
		if (!is_code)
			lines.push_back(line);
	}
	return lines;
}

std::set<std::string> anchors_of(const fs::path &page)
{
	std::set<std::string> anchors;

	for (const std::string &line : prose_of(page)) {
		std::string anchor;

		if (line.rfind('#', 0) != 0)
			continue;
		for (const char letter : line.substr(line.find(' ') + 1))
			if (isalnum(letter) || strchr("_- ", letter))
				anchor += letter == ' ' ? '-' : static_cast<char>(tolower(letter));
		anchors.insert(anchor);
	}
	return anchors;
}

TEST(Manual, HasNoDeadLink)
{
	const std::regex link(R"(\]\(([^)#:]*)(?:#([^)]*))?\))");
	std::vector<fs::path> pages = { SOURCE_FOLDER "/README.md" };
	size_t count = 0;

	for (const auto &entry : fs::directory_iterator(SOURCE_FOLDER "/docs"))
		if (entry.path().extension() == ".md")
			pages.push_back(entry.path());
	for (const fs::path &page : pages) {
		for (const std::string &line : prose_of(page)) {
			for (std::sregex_iterator at(line.begin(), line.end(), link), end;
			     at != end; ++at, count++) {
				const fs::path target =
					at->length(1) ? page.parent_path() / at->str(1) : page;

				EXPECT_TRUE(
					fs::exists(target) &&
					(!at->length(2) || anchors_of(target).count(at->str(2))))
					<< page << " has " << at->str();
			}
		}
	}
	EXPECT_GT(count, pages.size());
}
} // namespace
